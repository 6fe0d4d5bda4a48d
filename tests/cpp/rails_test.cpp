// An RDMA lane on NICs that the test controls, for what Soft-RoCE cannot be made to do: refuse to destroy a
// queue pair, fail only some READs, stand still at a chosen moment, or come in eights.
#include <cstring>
#include <future>
#include <thread>

#include "support.h"
#include "transport/borrower.h"
#include "transport/lender.h"
#include "transport/rdma/link.h"

namespace towline {
namespace {

constexpr std::uint64_t kReadBytes = 6 * kMiB;
constexpr protocol::RemoteRequestId kReadClaim{1, 1};

struct Faults {
  /// These concern payload, and let probes through.
  std::atomic<bool> stalls = false;
  std::atomic<bool> drops = false;
  Range unreachable_memory{};
  std::atomic<bool> refuses_to_destroy = false;
  /// Connecting two NICs hangs until the end of the test, unless they are these.
  std::optional<std::pair<int, int>> only_route{};
  std::atomic<bool> is_over = false;

  std::atomic<int> posted = 0;
  std::atomic<int> refusals = 0;
};

template <class Condition>
void wait_until(const Condition& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

class TestPair final : public rdma::QueuePair {
 public:
  TestPair(std::shared_ptr<Faults> faults, std::uint16_t nic)
      : faults_(std::move(faults)), end_{.lid = nic} {}

  const wire::QueueEnd& end() const override { return end_; }
  void connect(const wire::QueueEnd& other) override {
    const std::pair<int, int> route = std::minmax(end_.lid, other.lid);
    wait_until([&] { return faults_->only_route.value_or(route) == route || faults_->is_over; });
  }

  void post(std::span<const rdma::Read> chain) override {
    chains_.emplace_back(chain.begin(), chain.end());
    faults_->posted += is_payload(chains_.back()) ? 1 : 0;
    EXPECT_LE(chains_.size(), kChains);
  }

  std::size_t poll() override {
    if (chains_.empty() || (is_payload(chains_.front()) && faults_->stalls && end_.lid == 0)) return 0;
    if (is_payload(chains_.front()) && faults_->drops) fail(Code::kUnavailable, "long packets are dropped");
    for (const rdma::Read& read : chains_.front()) {
      if (faults_->unreachable_memory.contains({read.from, 1}))
        fail(Code::kUnavailable, "remote access error");
      std::memcpy(reinterpret_cast<char*>(read.to), reinterpret_cast<char*>(read.from), read.length);
    }
    chains_.pop_front();
    return 1;
  }

  void halt() override {}
  bool fence() override {
    const bool refuses = faults_->refuses_to_destroy;
    faults_->refusals += refuses ? 1 : 0;
    return !refuses;
  }

 private:
  static bool is_payload(const std::vector<rdma::Read>& chain) { return chain.back().length > 8; }

  std::shared_ptr<Faults> faults_;
  wire::QueueEnd end_;
  std::deque<std::vector<rdma::Read>> chains_;
};

class TestNic final : public rdma::Nic {
 public:
  TestNic(std::shared_ptr<Faults> faults, std::uint16_t number, unsigned gigabits)
      : faults_(std::move(faults)),
        number_(number),
        port_{cat("test", number)},
        facts_{.name = port_.name, .gigabits = gigabits} {}

  const wire::Port& port() const override { return port_; }
  const NicStats& facts() const override { return facts_; }
  std::string location() const override { return {}; }
  rdma::Key enrol(Range /*addresses*/, rdma::Rights /*access*/) override {
    return {1, 2, std::make_shared<char>()};
  }
  rdma::Key enrol(const Fd& /*file*/, Range addresses, rdma::Rights access) override {
    return enrol(addresses, access);
  }
  std::unique_ptr<rdma::QueuePair> create_pair(Role /*role*/) override {
    return std::make_unique<TestPair>(faults_, number_);
  }

 private:
  std::shared_ptr<Faults> faults_;
  std::uint16_t number_;
  wire::Port port_;
  NicStats facts_;
};

class RdmaLane : public testing::Test {
 protected:
  void install(const std::vector<unsigned>& speeds) {
    rdma::Nics nics;
    for (const unsigned speed : speeds)
      nics.usable.push_back(std::make_shared<TestNic>(shared_faults, nics.usable.size(), speed));
    fabric = std::make_shared<rdma::Fabric>(std::move(nics), lender.board(), Options{});
    for (const std::vector<char>* bytes : {&sent, &landed}) {
      const Range addresses{reinterpret_cast<std::uint64_t>(bytes->data()), kReadBytes};
      regions.add({.addresses = addresses, .exports = {fabric->register_memory(addresses, kHost, true)}});
    }
    lender.open_session(kReadClaim.session);
  }

  ~RdmaLane() override {
    faults.is_over = true;
    // The reader goes first, as these NICs would go on reading memory that the source has freed.
    reader.reset();
    threads.join(kNever);
    lender.close_session(kReadClaim.session);
    source_threads.join(kNever);
  }

  void start(bool required, std::shared_ptr<const Permit> permit = nullptr) {
    if (!fabric) install({400});
    const auto ends = std::make_shared<StreamPair>(false);
    link = rdma_link(lender.home(), std::make_shared<rdma::Path>(fabric, "peer", required));
    lender.lanes(kReadClaim.session)
        .serve(
            source_threads, [ends](const Signal&) { return BlockingStream(std::move(ends->far)); },
            link->lane_source(), [](const Error&) {});
    reader = std::make_unique<Borrower>(*link, threads, false, nullptr, [](const Error&) {});
    reader->add_lane(
        [ends](const Signal&, std::vector<Fd>&) { return BlockingStream(std::move(ends->near)); });

    wire::Grant grant{kReadClaim.request};
    lender.lend(
        kReadClaim,
        std::make_shared<LeasedMemory>(Layout::of({view_of(sent)}), [] {}, nullptr), *link, {}, grant);
    ASSERT_EQ(grant.route, wire::Route::kRdma);
    transfer = std::make_shared<Transfer>(
        Layout::of({view_of(landed)}), [this](const Outcome& how) { ended.set_value(how); },
        std::move(permit));
    reader->start(grant, transfer);
  }

  void start_and_stall(std::shared_ptr<const Permit> permit = nullptr) {
    faults.stalls = true;
    start(true, std::move(permit));
    wait_until([this] { return faults.posted == rdma::QueuePair::kChains; });
  }

  std::shared_ptr<Faults> shared_faults = std::make_shared<Faults>();
  Faults& faults = *shared_faults;
  std::vector<char> sent = pattern(kReadBytes);
  std::vector<char> landed = std::vector<char>(kReadBytes);
  RegionTable regions;
  Lender lender{std::make_shared<Pool>(Options{.pool = 0}), regions, 42, {}};
  std::shared_ptr<rdma::Fabric> fabric;
  std::promise<Outcome> ended;
  std::future<Outcome> outcome = ended.get_future();
  std::shared_ptr<Transfer> transfer;
  Threads threads;
  Threads source_threads;
  std::unique_ptr<Link> link;
  std::unique_ptr<Borrower> reader;
};

TEST_F(RdmaLane, CarriesWhatIsLent) {
  start(true);
  EXPECT_FALSE(outcome.get());
  EXPECT_TRUE(landed == sent);
  EXPECT_EQ(transfer->route(), Route::kRdma);
}

TEST_F(RdmaLane, ConfirmsTheLeaseAfterTheLastByte) {
  start_and_stall();
  lender.recall(kReadClaim);
  faults.stalls = false;
  EXPECT_TRUE(is_error(outcome.get(), Code::kExpired));
}

TEST_F(RdmaLane, KeysOutlastTheirRegistrationUntilTheReaderHasStopped) {
  start_and_stall();
  const std::weak_ptr<Export> keys =
      regions.remove_exposed(reinterpret_cast<std::uint64_t>(sent.data())).exports.at(0);
  lender.recall(kReadClaim);
  EXPECT_FALSE(keys.expired());
  lender.released(kReadClaim);
  wait_until([&] { return keys.expired(); });
  transfer->stop();
}

TEST_F(RdmaLane, ReportsNothingUntilAStalledPairIsDestroyed) {
  faults.refuses_to_destroy = true;
  start_and_stall();
  EXPECT_FALSE(transfer->stop());
  const auto has_ended = [this] { return outcome.wait_for(Seconds(0)) == std::future_status::ready; };
  wait_until([&] { return faults.refusals >= 2 || has_ended(); });
  EXPECT_FALSE(has_ended());
  faults.refuses_to_destroy = false;
  EXPECT_TRUE(is_error(outcome.get(), Code::kCancelled));
  EXPECT_EQ(fabric->reads_abandoned, rdma::QueuePair::kChains);
  EXPECT_EQ(fabric->pairs_fenced, 1U);
}

TEST_F(RdmaLane, APermitThatLapsesStopsReadsThatAreInFlight) {
  const auto permit = std::make_shared<Permit>();
  faults.stalls = true;
  permit->extend(Clock::now() + std::chrono::milliseconds(500));
  start(true, permit);
  EXPECT_TRUE(is_error(outcome.get(), Code::kTimeout, "permit"));
  EXPECT_EQ(fabric->pairs_fenced, faults.posted > 0 ? 1U : 0U);
}

TEST_F(RdmaLane, FindsTheOneRailOfSixtyFourWhileTheOthersHang) {
  faults.only_route = {0, 7};
  install(std::vector<unsigned>(8, 400));
  start(true);
  EXPECT_FALSE(outcome.get());
  EXPECT_TRUE(landed == sent);
}

TEST_F(RdmaLane, GivesUpANicThatFallsSilent) {
  faults.stalls = true;
  install({400, 400});
  start(true);
  EXPECT_FALSE(outcome.get());
  EXPECT_TRUE(landed == sent);
  EXPECT_NE(link->findings().find("reported nothing"), std::string::npos);
}

TEST_F(RdmaLane, LeavesASlowNicAlone) {
  install({25, 400});
  start(true);
  EXPECT_FALSE(outcome.get());
  EXPECT_EQ(fabric->bytes_read[0], 0U);
}

TEST_F(RdmaLane, StagesMemoryThatRegistersButCannotBeRead) {
  faults.unreachable_memory = {reinterpret_cast<std::uint64_t>(sent.data()), kReadBytes};
  start(true);
  EXPECT_FALSE(outcome.get());
  EXPECT_TRUE(landed == sent);
  EXPECT_EQ(transfer->route(), Route::kRdmaStaged);
}

TEST_F(RdmaLane, TurnsToTcpWhereOnlyProbesGetThrough) {
  faults.drops = true;
  start(false);
  EXPECT_FALSE(outcome.get());
  EXPECT_TRUE(landed == sent);
  EXPECT_EQ(transfer->route(), Route::kStream);
}

TEST_F(RdmaLane, OrFailsWithTheCauseIfRdmaIsRequired) {
  faults.drops = true;
  start(true);
  EXPECT_TRUE(is_error(outcome.get(), Code::kUnavailable, "long packets are dropped"));
}

}  // namespace
}  // namespace towline
