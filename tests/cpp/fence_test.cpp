// The fences one by one. Between whole nodes, a denial on the session usually gets there first and hides
// them.
#include <unistd.h>

#include <algorithm>
#include <future>
#include <latch>
#include <thread>

#include "support.h"
#include "transport/exporter.h"
#include "transport/shm/local_peer.h"
#include "transport/stream/client.h"
#include "transport/stream/server.h"
#include "transport/worker.h"

namespace towline {
namespace {

constexpr std::uint64_t kBytes = 3 * kMiB;
constexpr protocol::RemoteRequestId kClaim{1, 1};

struct Destination {
  std::vector<char> bytes = std::vector<char>(kBytes);
  std::shared_ptr<std::promise<Outcome>> ended = std::make_shared<std::promise<Outcome>>();
  std::future<Outcome> outcome = ended->get_future();
  std::shared_ptr<Transfer> transfer = std::make_shared<Transfer>(
      Layout::of({view_of(bytes)}), [promise = ended](const Outcome& how) { promise->set_value(how); });

  bool has_ended() const { return outcome.wait_for(Seconds(0)) == std::future_status::ready; }
};

TEST(Fence, APermitIsCheckedBeforeEachChunk) {
  std::vector<char> bytes(kBytes);
  const auto permit = std::make_shared<Permit>();
  const Time lapses = Clock::now() + std::chrono::milliseconds(20);
  permit->extend(lapses);
  Outcome outcome;
  int chunks = 0;
  const CopyJob job{std::make_shared<Transfer>(
                        Layout::of({view_of(bytes)}), [&](const Outcome& how) { outcome = how; }, permit),
                    [&](const Layout&, Range) {
                      ++chunks;
                      std::this_thread::sleep_until(lapses);
                    }};
  job.step();
  job.step();
  permit->extend(kNever);
  EXPECT_FALSE(job.step());
  EXPECT_LE(chunks, 1);
  EXPECT_TRUE(is_error(outcome, Code::kTimeout, "permit"));
}

TEST(Fence, WaitsForTheChunkUnderWayAndAdmitsNoOther) {
  Destination destination;
  std::latch inside(1);
  std::latch resume(1);
  int chunks = 0;
  const CopyJob job{destination.transfer, [&](const Layout&, Range) {
                      if (++chunks == 1) inside.count_down();
                      resume.wait();
                    }};
  std::thread copier([&] {
    while (job.step()) {
    }
  });
  inside.wait();
  EXPECT_FALSE(destination.transfer->stop());
  EXPECT_FALSE(destination.has_ended());
  resume.count_down();
  copier.join();
  ASSERT_TRUE(destination.has_ended());
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kCancelled));
  EXPECT_EQ(chunks, 1);
}

TEST(Fence, AdmitsNoThreadThatHasItsChunkButIsNotYetInside) {
  Destination destination;
  int chunks = 0;
  const CopyJob job{.transfer = destination.transfer,
                    .copy = [&](const Layout&, Range) { ++chunks; },
                    .prepare = [&] { EXPECT_TRUE(destination.transfer->stop()); }};
  job.step();
  EXPECT_EQ(chunks, 0);
}

// The first report may have started another transfer into the same destination, which a second would end.
TEST(Fence, ATransferReportsOnce) {
  int reports = 0;
  Transfer transfer(
      Layout::of_pieces({{1, 1}}), [&](const Outcome&) { ++reports; }, std::make_shared<Permit>());
  EXPECT_FALSE(Gate::Pass(transfer.gate()));
  transfer.end(Error(Code::kUnavailable, "attach is forbidden"));
  EXPECT_EQ(reports, 1);
}

// A source and its reader in one process.
class TwoEnds : public testing::Test {
 protected:
  // Tells the test of each question about the lease that follows the last byte.
  struct Reader final : StreamClient {
    using StreamClient::StreamClient;
    void post(ChunkRequest chunk) override {
      if (chunk->range.length == 0) on_confirmation();
      StreamClient::post(std::move(chunk));
    }
    std::function<void()> on_confirmation;
  };

  TwoEnds() { std::ranges::copy(caller, pool->data()); }
  ~TwoEnds() override {
    for (const auto& endpoint : endpoints) endpoint->close();
    node->pool->stop();
    threads.join(kNever);
  }

  LocalPeer neighbour(std::uint64_t incarnation = 42) const {
    LocalPeer::Introduction introduction{{}, ::getpid(), exporter.board_address(), incarnation};
    for (const int file : exporter.files()) introduction.files.emplace_back(::dup(file));
    return {introduction, kClaim.session, *node->pool, false, nullptr};
  }

  wire::Grant lend(bool from_pool, wire::Abilities abilities = {true, true}) {
    const Tensor tensor{.data = from_pool ? pool->data() : caller.data(), .shape = {kBytes}};
    wire::Grant grant{kClaim.request};
    memory = std::make_shared<LeasedMemory>(Layout::of({tensor}), [] {}, nullptr);
    node->leases.add(kClaim, memory);
    exporter.open(kClaim, memory->layout, Transport::kShm, abilities, grant);
    return grant;
  }

  CopyJob job_for(const wire::Grant& grant, std::uint64_t incarnation = 42) const {
    const Route route = route_for(Transport::kShm, grant.route, destination.transfer->destination());
    const auto job = neighbour(incarnation).job(route, grant, destination.transfer);
    if (!job) fail(Code::kUnavailable, "it takes the ring");
    return *job;
  }

  Outcome fetch(bool is_local, const std::function<void()>& on_confirmation = [] {}) {
    SocketPair sockets(is_local);
    const auto queue = std::make_shared<ChunkQueue>(node->intake, kClaim.session);
    const auto reader =
        std::make_shared<Reader>(net::Stream(std::move(sockets.near)), node, kClaim.session, queue);
    reader->on_confirmation = on_confirmation;
    endpoints = {reader,
                 std::make_shared<StreamServer>(net::Stream(std::move(sockets.far)), node, kClaim.session)};
    for (const auto& endpoint : endpoints) workers.add(endpoint, nullptr, {});
    queue->add(kClaim.request, destination.transfer);
    return destination.outcome.get();
  }

  std::vector<char> caller = pattern(kBytes);
  std::shared_ptr<Pool> pool = std::make_shared<Pool>(Options{.pool = kBytes});
  RegionTable regions;
  Exporter exporter{pool, regions, 42, {.attach_limit = kBytes}};
  std::shared_ptr<LeasedMemory> memory;
  Destination destination;
  Threads threads;
  std::shared_ptr<NodeResources> node =
      std::make_shared<NodeResources>(Options{.peer_timeout = Seconds(60)},
                                      std::make_shared<ThreadPool>(threads, "test-pool", 1, Duration()));
  Workers workers{threads, 2};
  std::vector<std::shared_ptr<Endpoint>> endpoints;
};

// The parameter picks the pool or caller memory, or a Unix socket or TCP.
class Lending : public TwoEnds, public testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(Both, Lending, testing::Bool());

TEST_P(Lending, LentPagesAreConfirmedAfterTheLastByte) {
  const wire::Grant grant = lend(GetParam());
  ASSERT_EQ(grant.route, GetParam() ? wire::Route::kMapped : wire::Route::kAttach);
  const CopyJob job = job_for(grant);
  job.step();
  job.step();
  exporter.close(kClaim);
  job.step();
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kExpired));
}

TEST_P(Lending, ALaterLeaseOnTheSameWordRevivesNothing) {
  const wire::Grant grant = lend(GetParam());
  exporter.close(kClaim);
  ASSERT_EQ(lend(GetParam()).word, grant.word);
  const CopyJob job = job_for(grant);
  while (job.step()) {
  }
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kExpired));
}

TEST_P(Lending, AConnectionCarriesWhatIsLent) {
  lend(false, {});
  EXPECT_FALSE(fetch(GetParam()));
  EXPECT_TRUE(destination.bytes == caller);
}

TEST_P(Lending, AConnectionCarriesNothingOfARecalledSource) {
  lend(false, {});
  EXPECT_TRUE(memory->gate.close());
  EXPECT_TRUE(is_error(fetch(GetParam()), Code::kExpired));
  EXPECT_TRUE(destination.bytes == std::vector<char>(kBytes));
}

TEST_P(Lending, AConnectionCarriesNothingThatIsNotReady) {
  lend(false, {});
  memory->ready = kMiB + 1;
  EXPECT_TRUE(is_error(fetch(GetParam()), Code::kExpired));
  EXPECT_EQ(std::count(destination.bytes.begin() + kMiB, destination.bytes.end(), 0), 2 * kMiB);
}

TEST_P(Lending, AGrantIsCheckedAgainstThePoolAndTheDestination) {
  wire::Grant grant = lend(true);
  Range run = grant.segments.bounds();
  (GetParam() ? run.offset += 1 : run.length -= 1);
  grant.segments = Layout::of_run(run);
  EXPECT_TRUE(fails_with(Code::kRefused, "out of bounds", [&] { job_for(grant); }));
}

TEST_F(Lending, AnotherProcessWithTheSamePidIsNotAttached) {
  const Outcome problem = attempt([&] {
    job_for(lend(false), 43).step();
    if (destination.has_ended()) throw Error(destination.outcome.get().value());
  });
  EXPECT_TRUE(is_error(problem, Code::kUnavailable));
  EXPECT_TRUE(destination.bytes == std::vector<char>(kBytes));
}

TEST_F(Lending, AGrowingTransferKeepsItsRoute) {
  const wire::Grant grant = lend(false);
  LocalPeer peer = neighbour();
  Destination later;
  later.transfer->note_route(Route::kRing);
  EXPECT_FALSE(peer.job(Route::kAttach, grant, later.transfer));
  destination.transfer->note_route(Route::kAttach);
  peer.give_up(Route::kAttach, Error(Code::kUnavailable, "it is forbidden"));
  EXPECT_TRUE(peer.job(Route::kAttach, grant, destination.transfer));
}

TEST_F(Lending, AProcessThatChangedDuringTheCopyFailsIt) {
  const CopyJob job = job_for(lend(false));
  job.step();
  auto* incarnation = reinterpret_cast<std::uint64_t*>(exporter.board_address());
  if (incarnation != nullptr) *incarnation = 43;
  while (job.step()) {
  }
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kPeerLost, "another process"));
}

class LentToASocket : public TwoEnds {
 protected:
  LentToASocket() { lend(false, {}); }
};

TEST_F(LentToASocket, PagesAreConfirmedOnce) {
  int confirmations = 0;
  EXPECT_FALSE(fetch(false, [&] { ++confirmations; }));
  EXPECT_TRUE(destination.bytes == caller);
  EXPECT_EQ(confirmations, 1);
}

TEST_F(LentToASocket, PagesThatAreRecalledBehindTheLastAnswerDoNotCount) {
  EXPECT_TRUE(is_error(fetch(false, [this] { memory->gate.close(); }), Code::kExpired));
}

}  // namespace
}  // namespace towline
