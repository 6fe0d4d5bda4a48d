// The reader of a neighbour's GPU, against a source that the test plays. Nothing here reaches a driver.
#include "transport/cuda_ipc/gpu_reader.h"

#include "base/options.h"
#include "support.h"

namespace towline {
namespace {

// How the reader's connection takes that answer to its request for a staged chunk.
Outcome outcome_of_staging(const wire::Staged& staged, const Transfer::OnEnd& on_end) {
  const Layout destination = Layout::of_run({kMiB, kMiB}, 0);
  const wire::Grant grant{.segments = destination, .stretches = {{{kMiB, Reach::kStaged}}}};
  GpuMappings mappings;
  const auto plan = std::make_shared<GpuPlan>(grant, destination, mappings,
                                              std::make_shared<GpuTrouble>([](Reach, const std::string&) {}),
                                              SharedMemory::create("board", 1));
  const auto node = std::make_shared<NodeResources>(resolved({}), nullptr);
  const auto queue = std::make_shared<ChunkQueue>(node->intake, 1, Transport::kShm);
  SocketPair sockets(true);
  const auto reader = std::make_shared<GpuReader>(net::Stream(std::move(sockets.near)), node, 1, queue);
  queue->add(1, std::make_shared<Transfer>(destination, on_end), plan);
  queue->feed(*reader);
  reader->poll(Clock::now());

  const std::string answer = static_cast<char>(wire::Marker::kFrame) + wire::encode(staged);
  iovec piece = to_iovec(answer);
  sockets.far.send_some({&piece, 1});
  return attempt([&] { reader->poll(Clock::now()); });
}

TEST(GpuReader, TakesOnlyTheAnswersThatStagingHas) {
  std::vector<Outcome> ends;
  const auto on_end = [&](const Outcome& outcome) { ends.push_back(outcome); };
  EXPECT_TRUE(is_error(outcome_of_staging({0, wire::Answer::kLent}, on_end), Code::kRefused, "unknown"));
  EXPECT_TRUE(is_error(outcome_of_staging({0, wire::Answer::kHeld}, on_end), Code::kRefused, "ring"));
  EXPECT_TRUE(is_error(outcome_of_staging({1, wire::Answer::kHeld}, on_end), Code::kRefused, "out of turn"));
  EXPECT_TRUE(ends.empty());

  EXPECT_FALSE(outcome_of_staging({0, wire::Answer::kLeaseEnded}, on_end));
  EXPECT_TRUE(is_error(ends.at(0), Code::kExpired));
}

}  // namespace
}  // namespace towline
