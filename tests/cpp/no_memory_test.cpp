// A frame that finds no memory fails its operation, and nothing else. With no memory at all, work can end.
#include <malloc.h>
#include <sys/resource.h>

#include <fstream>

#include "engine_fixture.h"
#include "node_fixture.h"

namespace towline {
namespace {

// Leaves the process only so much more to write to.
void limit_memory(rlim_t spare) {
  rlimit limit{};
  getrlimit(RLIMIT_DATA, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_DATA, &limit);
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmData:";) {
  }
  rlim_t kibibytes = 0;
  status >> kibibytes;
  limit.rlim_cur = std::min(kibibytes * kKiB + spare, limit.rlim_max);
  setrlimit(RLIMIT_DATA, &limit);
}

// The read's list is a frame of 32 MiB. Memory suffices for the message, but not for that too.
bool survives_a_frame_without_memory() {
  const Node node({.pool = 0, .peer_timeout = Seconds(60)});
  const Node peer({.pool = 0, .peer_timeout = Seconds(60)});
  std::vector<char> near(1);
  const std::vector<char> far = pattern(1);
  expose_all(node, near);
  expose_all(peer, far);
  const std::vector<std::uint64_t> addresses(kMaxPieces, start_of(far));
  const std::vector<std::uint64_t> lengths(kMaxPieces, 1);
  const std::array<std::uint32_t, 1> first{0};
  const Chosen here{node.raw().prepare(std::array{start_of(near)}, std::span(lengths).first(1)), first};
  const Chosen there{node.raw().prepare(addresses, lengths), first};
  node.raw().probe(peer.address());

  limit_memory(48 * kMiB);
  const Outcome starved = end_of(node.raw().read(peer.address(), here, there));
  limit_memory(1024 * kMiB);
  return starved && starved->reason() == Reason::kOutOfResources && node.raw().is_connected(peer.address()) &&
         !end_of(node.raw().read(peer.address(), here, there)) && near == far;
}

TEST(NoMemory, AReadFailsAndItsProcessAndSessionGoOn) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer ends the process when an allocation fails";
#endif
  // A new process has no freed memory that the frame could use.
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(_exit(survives_a_frame_without_memory() ? 0 : 1), testing::ExitedWithCode(0), "");
}

// Each cancel allocates: its error, and the record of the gap that it leaves in the pool.
bool survives_an_exhausted_heap() {
  ::mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): no other thread runs yet.
  Node node({.pool = 16 * kMiB});
  std::vector<char> bytes = pattern(100);
  std::vector<Op> offers;
  offers.reserve(1000);
  for (int key = 0; key < 1000; ++key) offers.push_back(node.put(cat(key), {{view_of(bytes)}}));

  limit_memory(32 * kMiB);
  void* hoard = nullptr;
  for (std::size_t size = 64 * kKiB; size >= sizeof hoard; size -= size > kKiB ? size / 2 : sizeof hoard) {
    while (void* block = std::malloc(size)) *static_cast<void**>(block) = std::exchange(hoard, block);
  }
  bool has_coped = true;
  for (std::size_t index = 0; index < offers.size(); index += 2) has_coped &= offers[index].cancel();
  const Outcome refusal = attempt([&] { node.put("new", {{view_of(bytes)}}); });
  has_coped &= refusal && refusal->reason() == Reason::kOutOfResources;
  // The limit stays, and malloc keeps what it has.
  while (hoard != nullptr) std::free(std::exchange(hoard, *static_cast<void**>(hoard)));
  node.put("new", {{view_of(bytes)}}).cancel();
  return has_coped && node.stats().pool_bytes_used == 4 * kKiB * 500;
}

TEST(NoMemory, WithAnExhaustedHeapWorkEndsAndNewWorkIsRefused) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer ends the process when an allocation fails";
#endif
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(_exit(survives_an_exhausted_heap() ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace

namespace protocol {
namespace {

TEST_F(EngineTest, ARequestThatFindsNoMemoryFailsAlone) {
  const Op bystander = get(30s);
  open("peer:1", {kFirst});
  const std::vector<char> memory(8);
  const std::array address{start_of(memory)};
  const std::array length{std::uint64_t{memory.size()}};
  node->expose({address[0], length[0]}, true);
  std::vector<Call> requests;
  requests.push_back(calls::get("peer:1", "other", {}));
  requests.push_back(calls::push({"peer:1"}, "key", {{new_tensor(1)}}, {}));
  requests.push_back(calls::transfer(Verb::kRead, "peer:1", {address, address, length}, {}));
  requests.push_back(calls::transfer(Verb::kWrite, "peer:1", {address, address, length}, {}));
  for (Call& call : requests) {
    node->failing_frames = 1;
    EXPECT_TRUE(is_error(outcome_of(node->start(std::move(call))), Code::kUnavailable, "out of resources"));
  }
  pass(2s);
  EXPECT_TRUE(sent<wire::Permit>().empty());
  EXPECT_EQ(node->stats().pool_bytes_used, 0U);
  EXPECT_FALSE(bystander.done());
}

TEST_F(EngineTest, AGrantThatFindsNoMemoryUsesUpNoReader) {
  node->accept(kFirst, 5s);
  for (const std::uint64_t size : {std::uint64_t{1}, kBulk}) {
    const Op op = node->start(calls::put("key", {{new_tensor(size)}}, {.copy = false}));
    node->failing_frames = 1;
    node->receive(kFirst, wire::Get{1, "key"});
    EXPECT_TRUE(is_error(sent<wire::Deny>().at(0).why, Code::kUnavailable, "out of resources"));
    EXPECT_TRUE(node->leases.empty());
    node->receive(kFirst, wire::Get{2, "key"});
    node->receive(kFirst, wire::Release{2, true});
    EXPECT_FALSE(outcome_of(op));
  }
}

TEST_F(EngineTest, AnyOtherFrameThatFindsNoMemoryEndsOnlyItsSession) {
  const Op op = get(30s);
  open("peer:1", {kFirst});
  node->accept(kSecond, 5s);
  grant(kFirst, id_of(op));
  node->failing_frames = 1;
  node->fetches.at(0).transfer->end(std::nullopt);
  EXPECT_FALSE(outcome_of(op));
  EXPECT_EQ(node->hang_ups, std::vector{kFirst}) << "which frees the lease that the Release was for";
}

}  // namespace
}  // namespace protocol
}  // namespace towline
