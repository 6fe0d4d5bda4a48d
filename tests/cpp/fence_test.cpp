// The fences one by one. Between whole nodes, a denial on the session usually gets there first and hides
// them.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <latch>
#include <thread>

#include "support.h"
#include "transport/blocking_stream.h"
#include "transport/borrower.h"
#include "transport/lender.h"
#include "transport/shm/link.h"
#include "transport/tcp/link.h"
#include "transport/tcp/splicer.h"
#include "transport/tcp/stream_carrier.h"
#include "wire/frame.h"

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

// A source and its reader in one process. The parameter picks the pool or caller memory, or Unix or TCP
// lanes.
class Lending : public testing::TestWithParam<bool> {
 protected:
  Lending() {
    std::ranges::copy(caller, pool->data());
    lender.open_session(kClaim.session);
  }
  ~Lending() override {
    lender.close_session(kClaim.session);
    reader.reset();
    threads.join(kNever);
  }

  std::unique_ptr<Link> neighbour(std::uint64_t incarnation = 42) const {
    Introduction introduction{{}, ::getpid(), lender.board_address(), incarnation};
    for (const int file : lender.files()) introduction.files.emplace_back(::dup(file));
    auto link = shm_link(lender.home());
    link->meet(introduction);
    return link;
  }

  wire::Grant lend(bool from_pool, wire::Abilities abilities) {
    const Tensor tensor{.data = from_pool ? pool->data() : caller.data(), .shape = {kBytes}};
    wire::Grant grant{kClaim.request};
    leased = std::make_shared<LeasedMemory>(Layout::of({tensor}), [] {}, nullptr);
    lender.lend(kClaim, leased, *neighbour(), abilities, grant);
    return grant;
  }

  void connect_lane() {
    const auto ends = std::make_shared<SocketPair>(GetParam());
    lane_link = GetParam() ? neighbour() : tcp_link("");
    LaneSource source = lane_link->lane_source();
    const auto file = std::make_shared<Fd>(source.files.empty() ? -1 : ::dup(source.files[0]));
    lender.lanes(kClaim.session)
        .serve(
            threads, [ends](const Signal&) { return BlockingStream(net::Stream(std::move(ends->far))); },
            std::move(source), [](const Error&) {});
    const auto open = [ends, file](const Signal&, std::vector<Fd>& files) {
      if (*file) files.push_back(std::move(*file));
      return BlockingStream(net::Stream(std::move(ends->near)));
    };
    reader = std::make_unique<Borrower>(*lane_link, threads, true, nullptr, [](const Error&) {});
    reader->add_lane(open);
  }

  std::vector<char> caller = pattern(kBytes);
  std::shared_ptr<Pool> pool = std::make_shared<Pool>(Options{.pool = kBytes});
  RegionTable regions;
  Lender lender{pool, regions, 42, {.attach_limit = kBytes}};
  Destination destination;
  Threads threads;
  std::unique_ptr<Link> lane_link;
  std::shared_ptr<LeasedMemory> leased;
  std::unique_ptr<Borrower> reader;
};
INSTANTIATE_TEST_SUITE_P(Both, Lending, testing::Bool());

TEST_P(Lending, LentPagesAreConfirmedAfterTheLastByte) {
  const wire::Grant grant = lend(GetParam(), neighbour()->abilities());
  ASSERT_EQ(grant.route, GetParam() ? wire::Route::kMapped : wire::Route::kAttach);
  const CopyJob job = *neighbour()->way(grant, destination.transfer).job;
  job.step();
  job.step();
  lender.recall(kClaim);
  job.step();
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kExpired));
}

TEST_P(Lending, ALaterLeaseOnTheSameWordRevivesNothing) {
  const wire::Grant grant = lend(GetParam(), {true, true});
  lender.recall(kClaim);
  ASSERT_EQ(lend(GetParam(), {true, true}).word, grant.word);
  const CopyJob job = *neighbour()->way(grant, destination.transfer).job;
  while (job.step()) {
  }
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kExpired));
}

TEST_P(Lending, ALaneCarriesWhatIsLent) {
  connect_lane();
  lend(false, {});
  reader->start({kClaim.request}, destination.transfer);
  EXPECT_FALSE(destination.outcome.get());
  EXPECT_EQ(destination.bytes, caller);
}

TEST_P(Lending, ALaneCarriesNothingOfARecalledSource) {
  connect_lane();
  lend(false, {});
  lender.recall(kClaim);
  EXPECT_TRUE(leased->gate.close());
  reader->start({kClaim.request}, destination.transfer);
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kExpired));
  EXPECT_EQ(destination.bytes, std::vector<char>(kBytes));
}

TEST_P(Lending, AGrantIsCheckedAgainstThePoolAndTheDestination) {
  wire::Grant grant = lend(true, {true, true});
  (GetParam() ? grant.segments[0].base += 1 : grant.segments[0].run -= 1);
  EXPECT_TRUE(
      fails_with(Code::kRefused, "out of bounds", [&] { neighbour()->way(grant, destination.transfer); }));
}

TEST_F(Lending, AnotherProcessWithTheSamePidIsNotAttached) {
  EXPECT_TRUE(neighbour()->abilities().attach);
  EXPECT_FALSE(neighbour(43)->abilities().attach);
}

TEST_F(Lending, AProcessThatChangedDuringTheCopyFailsIt) {
  const CopyJob job = *neighbour()->way(lend(false, {true, true}), destination.transfer).job;
  auto* incarnation = reinterpret_cast<std::uint64_t*>(lender.board_address());
  if (incarnation != nullptr) *incarnation = 43;
  while (job.step()) {
  }
  EXPECT_TRUE(is_error(destination.outcome.get(), Code::kPeerLost, "another process"));
}

// A TCP lane whose source the test plays, with the real carrier.
class LentToASocket : public testing::Test {
 protected:
  ~LentToASocket() override { stop(); }

  /// `after_last_chunk` runs between the answer to that chunk and whatever the reader asks next.
  Outcome read(const std::function<void()>& after_last_chunk = [] {}) {
    threads.spawn("source", [&] {
      attempt([&] {
        const auto carrier = stream_carrier(far, stopped);
        while (true) {
          const auto fetch = net::expect<wire::Fetch>(receive_frame(far, {stopped}));
          confirmations += fetch.length == 0 ? 1 : 0;
          carrier->send({layout, gate, nullptr}, fetch);
          if (fetch.chunk().end() == kBytes) after_last_chunk();
        }
      });
    });
    reader->add_lane(
        [this](const Signal&, std::vector<Fd>&) { return BlockingStream(std::move(ends.near)); });
    reader->start({1}, destination.transfer);
    Outcome outcome = destination.outcome.get();
    stop();
    return outcome;
  }

  void stop() {
    stopped.raise();
    reader.reset();
    threads.join(kNever);
  }

  std::vector<char> source = pattern(kBytes);
  Layout layout = Layout::of({view_of(source)});
  Gate gate{[] {}};
  Destination destination;
  int confirmations = 0;
  StreamPair ends{false};
  BlockingStream far{std::move(ends.far)};
  Signal stopped;
  Threads threads;
  std::unique_ptr<Link> link = tcp_link("");
  std::unique_ptr<Borrower> reader =
      std::make_unique<Borrower>(*link, threads, false, nullptr, [](const Error&) {});
};

TEST_F(LentToASocket, PagesAreConfirmedOnce) {
  EXPECT_FALSE(read());
  EXPECT_TRUE(destination.bytes == source);
  EXPECT_EQ(confirmations, 1);
}

TEST_F(LentToASocket, PagesThatAreRecalledBehindTheLastAnswerDoNotCount) {
  const Outcome outcome = read([this] {
    EXPECT_TRUE(gate.close());
    std::ranges::fill(source, 0);
  });
  EXPECT_TRUE(is_error(outcome, Code::kExpired));
}

TEST_F(LentToASocket, WithoutAPipeTheyAreCopied) {
  const std::array<Splicer, 64> more_than_a_process_may_have;
  EXPECT_FALSE(read([this] {
    gate.close();
    std::ranges::fill(source, 0);
  }));
  EXPECT_TRUE(destination.bytes == pattern(kBytes));
  EXPECT_EQ(confirmations, 0);
}

}  // namespace
}  // namespace towline
