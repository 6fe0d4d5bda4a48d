// Both ends of a data connection that uses RDMA, on a real worker and on NICs that the test controls.
#include <future>

#include "base/options.h"
#include "fake_nic.h"
#include "support.h"
#include "transport/exporter.h"
#include "transport/verbs/endpoints.h"
#include "transport/worker.h"

namespace towline {
namespace {

constexpr std::uint64_t kReadBytes = 6 * kMiB + 100;
constexpr int kWindowChains = verbs::QueuePair::kChains;
constexpr int kNoLimit = std::numeric_limits<int>::max();

template <class Condition>
bool comes_true(const Condition& condition) {
  for (const Time deadline = Clock::now() + std::chrono::seconds(30); !condition();) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

Range addresses_of(const std::vector<char>& bytes) {
  return {reinterpret_cast<std::uint64_t>(bytes.data()), bytes.size()};
}

struct VerbsRead {
  bool has_ended() const { return outcome.wait_for(Seconds(0)) == std::future_status::ready; }
  Outcome wait() const {
    return comes_true([this] { return has_ended(); }) ? outcome.get()
                                                      : Error(Code::kPending, "it never ended");
  }

  protocol::RemoteRequestId lease{1, 1};
  std::vector<char> landed = std::vector<char>(kReadBytes);
  std::promise<Outcome> ended{};
  std::shared_future<Outcome> outcome = ended.get_future();
  std::shared_ptr<Transfer> transfer{};
};

class Verbs : public testing::Test {
 protected:
  ~Verbs() override {
    // The reader goes first, as these NICs would go on reading memory that the source has freed.
    faults.allowance = 0;
    for (std::shared_ptr<Endpoint>* end : {&reader, &server}) {
      const std::weak_ptr<Endpoint> weak = *end;
      if (*end) std::exchange(*end, nullptr)->close();
      EXPECT_TRUE(comes_true([&] { return weak.expired(); }));
    }
    pool->stop();
    threads.join(kNever);
  }

  void install(const std::vector<unsigned>& speeds, std::size_t many_pairs = verbs::Fabric::kManyPairs) {
    verbs::Nics nics;
    for (const unsigned speed : speeds)
      nics.usable.push_back(std::make_shared<FakeNic>(shared_faults, nics.usable.size(), speed));
    fabric = std::make_shared<verbs::Fabric>(std::move(nics), exporter.board(), Options{}, many_pairs);
  }

  void connect() {
    if (!fabric) install({400});
    if (!path) path = std::make_shared<verbs::Path>(fabric, "peer", is_required);
    SocketPair sockets(false);
    server = verbs::make_server(fabric, net::Stream(std::move(sockets.far)), source_node, 1);
    reader = verbs::make_reader(path, net::Stream(std::move(sockets.near)), reader_node, 1, queue);
    workers.add_to_first(server, nullptr);
    workers.add_to_first(reader, [this](const Error&) { is_broken = true; });
  }

  void start(VerbsRead& one, std::shared_ptr<const Permit> permit = nullptr) {
    if (!reader) connect();
    const auto add = [&](const std::vector<char>& bytes) {
      const Range addresses = addresses_of(bytes);
      regions.add({.addresses = addresses, .exports = {fabric->register_memory(addresses, kHost, true)}});
    };
    if (registers_source) add(sent);
    if (registers_destination) add(one.landed);
    faults.refuses_to_register = refuses_rings;

    const auto memory =
        std::make_shared<LeasedMemory>(Layout::of({view_of(sent)}), [] {}, [](const Error&) {});
    wire::Grant grant{.request = one.lease.request};
    exporter.open(one.lease, memory->layout, Transport::kRdma, {}, grant);
    source_node->leases.add(one.lease, memory);
    const Layout destination = Layout::of({view_of(one.landed)});
    one.transfer = std::make_shared<Transfer>(
        destination, [&one](const Outcome& how) { one.ended.set_value(how); }, std::move(permit));
    one.transfer->note_route(Route::kRdma);
    queue->add(grant.request, one.transfer, verbs::make_plan(grant, destination, regions, false));
  }

  void start_and_stall(std::shared_ptr<const Permit> permit = nullptr) {
    faults.allowance = 0;
    start(read, std::move(permit));
    ASSERT_TRUE(comes_true([this] { return faults.posted == kWindowChains; }));
  }

  void expect_exact(const VerbsRead& one, Route route) const {
    const Outcome outcome = one.wait();
    ASSERT_FALSE(outcome) << outcome->what();
    EXPECT_TRUE(one.landed == sent);
    EXPECT_EQ(one.transfer->route(), route);
  }

  bool is_required = true;
  bool registers_source = true;
  bool registers_destination = true;
  bool refuses_rings = false;

  std::shared_ptr<NicFaults> shared_faults = std::make_shared<NicFaults>();
  NicFaults& faults = *shared_faults;
  std::vector<char> sent = pattern(kReadBytes);
  VerbsRead read;
  VerbsRead second{{1, 2}};
  RegionTable regions;
  Exporter exporter{std::make_shared<Pool>(Options{.pool = 0}), regions, 42, {}};
  Threads threads;
  std::shared_ptr<ThreadPool> pool =
      std::make_shared<ThreadPool>(threads, "test-pool", 2, std::chrono::seconds(1));
  std::shared_ptr<NodeResources> source_node = std::make_shared<NodeResources>(resolved({}), pool);
  std::shared_ptr<NodeResources> reader_node = std::make_shared<NodeResources>(resolved({}), pool);
  std::shared_ptr<ChunkQueue> queue = std::make_shared<ChunkQueue>(reader_node->intake, 1);
  Workers workers{threads, 1};
  std::shared_ptr<verbs::Fabric> fabric;
  std::shared_ptr<verbs::Path> path;
  std::shared_ptr<Endpoint> server;
  std::shared_ptr<Endpoint> reader;
  std::atomic<bool> is_broken = false;
};

class VerbsRoutes : public Verbs, public testing::WithParamInterface<std::tuple<bool, bool>> {};

TEST_P(VerbsRoutes, CarryEveryByteAndStageOnlyWhereTheyMust) {
  std::tie(registers_source, registers_destination) = GetParam();
  start(read);
  expect_exact(read, registers_source ? Route::kRdma : Route::kRdmaStaged);
  EXPECT_EQ(source_node->staging.used() == 0, registers_source);
  EXPECT_EQ(reader_node->staging.used() == 0, registers_destination);
}

INSTANTIATE_TEST_SUITE_P(Verbs, VerbsRoutes, testing::Combine(testing::Bool(), testing::Bool()));

TEST_F(Verbs, EachChainThatEndsIsReplacedAtOnceAcrossChunks) {
  start_and_stall();
  for (int finished = 1; finished <= 2 * kWindowChains; ++finished) {
    faults.allowance = 1;
    ASSERT_TRUE(comes_true([&] { return faults.posted == kWindowChains + finished; }));
  }
  EXPECT_FALSE(read.has_ended());
  faults.allowance = kNoLimit;
  expect_exact(read, Route::kRdma);
}

TEST_F(Verbs, ANicThatHasItsFillOfBytesGivesEachPairOneChain) {
  install({400});
  fabric->rails.unfinished_bytes[0] = verbs::Nic::kMostBytes;
  faults.allowance = 0;
  start(read);
  ASSERT_TRUE(comes_true([this] { return faults.posted > 0; }));
  EXPECT_EQ(read.outcome.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  EXPECT_EQ(faults.posted, 1);
  faults.allowance = kNoLimit;
  expect_exact(read, Route::kRdma);
}

TEST_F(Verbs, ConfirmsTheLeaseAfterTheLastByte) {
  start_and_stall();
  exporter.close(read.lease);
  faults.allowance = kNoLimit;
  EXPECT_TRUE(is_error(read.wait(), Code::kExpired));
}

TEST_F(Verbs, KeysOutlastTheirRegistrationUntilTheReaderHasStopped) {
  start_and_stall();
  const std::weak_ptr<Export> keys = regions.remove_exposed(addresses_of(sent).offset).exports.at(0);
  exporter.close(read.lease);
  EXPECT_FALSE(keys.expired());
  exporter.released(read.lease);
  EXPECT_TRUE(comes_true([&] { return keys.expired(); }));
}

TEST_F(Verbs, ReportsNothingUntilAStalledPairIsDestroyed) {
  faults.refuses_to_destroy = true;
  start_and_stall();
  const bool was_idle = read.transfer->stop();
  EXPECT_FALSE(was_idle);
  EXPECT_TRUE(comes_true([&] { return faults.refusals >= 2 || read.has_ended(); }));
  EXPECT_FALSE(read.has_ended());
  faults.refuses_to_destroy = false;
  EXPECT_TRUE(was_idle || is_error(read.wait(), Code::kCancelled));
  EXPECT_EQ(fabric->reads_abandoned, verbs::QueuePair::kChains);
  EXPECT_EQ(fabric->pairs_fenced, 1U);
}

TEST_F(Verbs, AFenceFailsNoOtherReadOnItsPair) {
  start_and_stall();
  start(second);
  read.transfer->stop();
  EXPECT_TRUE(is_error(read.wait(), Code::kCancelled));
  faults.allowance = kNoLimit;
  expect_exact(second, Route::kRdma);
  EXPECT_EQ(std::ranges::count(read.landed, 0), std::ssize(read.landed));
}

TEST_F(Verbs, APermitThatLapsesStopsReadsThatAreInFlight) {
  const auto permit = std::make_shared<Permit>();
  faults.allowance = 0;
  permit->extend(Clock::now() + std::chrono::milliseconds(500));
  start(read, permit);
  EXPECT_TRUE(is_error(read.wait(), Code::kTimeout, "permit"));
  EXPECT_EQ(faults.halts, faults.posted > 0 ? 1 : 0);
}

TEST_F(Verbs, ANewConnectionFinishesWhatALostOneHadInFlight) {
  start_and_stall();
  std::exchange(server, nullptr)->close();
  ASSERT_TRUE(comes_true([this] { return is_broken.load(); }));
  faults.allowance = kNoLimit;
  connect();
  expect_exact(read, Route::kRdma);
}

TEST_F(Verbs, FindsTheOneRailOfSixtyFourWhileTheOthersAreSlowToFail) {
  faults.only_route = {0, 7};
  install(std::vector<unsigned>(8, 400));
  start(read);
  expect_exact(read, Route::kRdma);
}

TEST_F(Verbs, GivesUpANicThatFallsSilent) {
  faults.allowance = 0;
  install({400, 400});
  start(read);
  expect_exact(read, Route::kRdma);
  EXPECT_NE(path->findings().find("reported nothing"), std::string::npos);
}

TEST_F(Verbs, PrefersAFastNic) {
  install({25, 400});
  start(read);
  expect_exact(read, Route::kRdma);
  const std::uint64_t before = fabric->bytes_read[0];
  ASSERT_TRUE(comes_true([this] { return path->findings().find("test1 to test1") != std::string::npos; }));
  start(second);
  expect_exact(second, Route::kRdma);
  EXPECT_LE(fabric->bytes_read[0], before + sizeof(std::uint64_t));
}

TEST_F(Verbs, StagesMemoryThatRegistersButCannotBeRead) {
  faults.unreachable_memory = addresses_of(sent);
  start(read);
  expect_exact(read, Route::kRdmaStaged);

  const int errors = faults.access_errors;
  registers_source = registers_destination = false;
  std::swap(read.landed, second.landed);
  start(second);
  expect_exact(second, Route::kRdmaStaged);
  EXPECT_EQ(faults.access_errors, errors) << "the next transfer has tried the same keys";
}

TEST_F(Verbs, TurnsToTcpWhereOnlyProbesGetThrough) {
  faults.drops = true;
  is_required = false;
  start(read);
  expect_exact(read, Route::kStream);
}

TEST_F(Verbs, OrFailsWithTheCauseIfRdmaIsRequired) {
  faults.drops = true;
  start(read);
  EXPECT_TRUE(is_error(read.wait(), Code::kUnavailable, "long packets are dropped"));
}

TEST_F(Verbs, NamesTheEndWhoseNicsRefuseARing) {
  registers_source = false;
  refuses_rings = true;
  start(read);
  EXPECT_TRUE(is_error(read.wait(), Code::kUnavailable, "staging: "));

  const int refusals = faults.refusals;
  EXPECT_TRUE(fails_with(Code::kUnavailable, "locked", [&] { fabric->make_ring(kMiB, kHost, true, true); }));
  EXPECT_EQ(faults.refusals, refusals) << "the NIC was asked again at once";
}

TEST_F(Verbs, TakesTcpWhileTheSourceHasNoRoomToStage) {
  registers_source = is_required = false;
  const std::shared_ptr<void> all = source_node->staging.try_reserve(StagingPool::kLimit);
  start(read);
  expect_exact(read, Route::kStream);
}

TEST_F(Verbs, OrWaitsForRoomAndThenGivesItBack) {
  registers_source = registers_destination = false;
  const std::shared_ptr<void> most = source_node->staging.try_reserve(StagingPool::kLimit - 4 * kMiB);
  std::shared_ptr<void> rest = source_node->staging.try_reserve(4 * kMiB);
  start(read);
  ASSERT_TRUE(comes_true([this] { return reader_node->staging.used() > 0; }));
  EXPECT_EQ(read.outcome.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  rest.reset();
  expect_exact(read, Route::kRdmaStaged);
  EXPECT_TRUE(comes_true([this] { return source_node->staging.used() == StagingPool::kLimit - 4 * kMiB; }));
}

TEST_F(Verbs, ACrowdedNodeRetiresIdlePairsAtBothEndsAndMakesThemAgain) {
  install({400, 400}, 1);
  start(read);
  expect_exact(read, Route::kRdma);
  EXPECT_TRUE(comes_true([this] { return fabric->pairs() == 0; }));
  start(second);
  expect_exact(second, Route::kRdma);
}

}  // namespace
}  // namespace towline
