// Workers, the pool of threads and the queue of chunks, with endpoints that move no bytes.
#include "transport/worker.h"

#include <deque>
#include <future>
#include <latch>
#include <thread>

#include "base/options.h"
#include "support.h"

namespace towline {
namespace {

constexpr Duration kLongWait = std::chrono::seconds(30);

template <class Value>
bool comes(std::promise<Value>& promise) {
  return promise.get_future().wait_for(kLongWait) == std::future_status::ready;
}

class Pools : public testing::Test {
 protected:
  ~Pools() override { finish(); }

  void finish() {
    if (!release.try_wait()) release.count_down();
    pool->stop();
    threads.join(kNever);
  }

  void get_stuck(std::uint64_t owner) {
    pool->run(owner, [this] {
      ++stuck;
      release.wait();
    });
  }

  std::latch release{1};
  std::atomic<unsigned> stuck = 0;
  Threads threads;
  std::shared_ptr<ThreadPool> pool = std::make_shared<ThreadPool>(threads, "test-pool", 2, kLongWait);
};

TEST_F(Pools, AStuckOwnerLeavesThreadsToTheOthers) {
  for (int task = 0; task < 50; ++task) get_stuck(1);
  while (stuck < 2) std::this_thread::yield();
  std::promise<void> ran;
  pool->run(2, [&] { ran.set_value(); });
  EXPECT_TRUE(comes(ran));
  EXPECT_EQ(stuck, 2U);
  finish();
  EXPECT_EQ(stuck, 50U);
}

TEST_F(Pools, ManyStuckOwnersTakeOnlyTheSpareThreads) {
  constexpr unsigned kMost = 2 + ThreadPool::kSpareThreads;
  for (std::uint64_t owner = 1; owner < 50; ++owner) get_stuck(owner);
  for (const Time deadline = Clock::now() + kLongWait; stuck < kMost && Clock::now() < deadline;)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_EQ(stuck, kMost);
}

TEST(StagingPool, KeepsToItsLimitAndLeavesAShareThatRingsCannotTake) {
  StagingPool staging(4 * kMiB);
  std::vector<std::shared_ptr<SharedMemory>> rings;
  rings.reserve(5);
  for (int ring = 0; ring < 5; ++ring) rings.push_back(staging.try_share("ring", kMiB));
  EXPECT_EQ(std::ranges::count(rings, nullptr), 2);
  const std::shared_ptr<void> last = staging.try_reserve(kMiB);
  EXPECT_TRUE(last && !staging.try_reserve(1));
  EXPECT_EQ(staging.for_device(kHost, kMiB).bytes, 64 * kKiB);
  rings.clear();
  EXPECT_EQ(staging.used(), kMiB);
}

// Keeps the chunks that it is given, and does what the test says when it is polled.
struct Puppet final : Endpoint {
  using Endpoint::Endpoint;
  using Endpoint::offload;

  int fd() const override { return signal.fd(); }
  std::uint64_t room() const override { return chunks.size() < window ? kMiB : 0; }
  bool is_idle() const override { return worker() && chunks.empty(); }
  void post(ChunkRequest chunk) override { chunks.push_back(std::move(chunk)); }
  Wait poll(Time /*now*/) override { return on_poll(*this); }
  bool fence() override { return on_fence(); }

  Signal signal;
  std::size_t window = 1;
  std::deque<ChunkRequest> chunks;
  std::function<Wait(Puppet&)> on_poll;
  std::function<bool()> on_fence = [] { return true; };
};

class OneWorker : public Pools {
 protected:
  std::shared_ptr<Puppet> start(
      std::function<Endpoint::Wait(Puppet&)> on_poll, const Worker::OnBroken& on_broken = {},
      std::function<bool()> on_fence = [] { return true; }) {
    auto puppet = std::make_shared<Puppet>(node, 1);
    puppet->on_poll = std::move(on_poll);
    puppet->on_fence = std::move(on_fence);
    workers.add(puppet, on_broken, {});
    return puppet;
  }

  /// Whether a further endpoint gets its turn.
  bool still_works() {
    std::promise<void> broken;
    start([](Puppet&) -> Endpoint::Wait { throw Error(Code::kPeerLost, "done"); },
          [&](const Error&) { broken.set_value(); });
    return comes(broken);
  }

  std::shared_ptr<NodeResources> node = std::make_shared<NodeResources>(resolved({}), pool);
  Workers workers{threads, 1};
};

TEST_F(OneWorker, AFailedAllocationEndsOnlyItsEndpointOnceThatIsFenced) {
  const auto busy = start([](Puppet&) { return Endpoint::kAgain; });
  std::atomic<bool> is_fenced = false;
  std::promise<Error> broken;
  std::future<Error> why = broken.get_future();
  start([](Puppet&) -> Endpoint::Wait { throw std::bad_alloc(); },
        [&](const Error& error) { broken.set_value(error); }, [&] { return is_fenced.load(); });
  EXPECT_TRUE(still_works());
  EXPECT_EQ(why.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  is_fenced = true;
  EXPECT_EQ(why.get().code(), Code::kUnavailable);
  busy->close();
  finish();
}

TEST_F(OneWorker, OffloadedWorkHoldsUpOnlyItsEndpoint) {
  std::atomic<int> polls = 0;
  std::promise<void> broken;
  const auto slow = start(
      [&](Puppet& self) {
        ++polls;
        self.offload([this] {
          release.wait();
          throw Error(Code::kUnavailable, "the GPU has failed");
        });
        return Endpoint::kAgain;
      },
      [&](const Error&) { broken.set_value(); });
  slow->signal.raise();
  EXPECT_TRUE(still_works());
  slow->wake();
  EXPECT_TRUE(still_works());
  release.count_down();
  EXPECT_TRUE(comes(broken));
  EXPECT_EQ(polls, 1);
  finish();
}

TEST_F(OneWorker, AnEndpointThatIsClosedLeavesItsConfirmationToAnIdleOne) {
  const auto queue = std::make_shared<ChunkQueue>(node->intake, 1);
  std::promise<void> ended;
  queue->add(1, std::make_shared<Transfer>(Layout::of_pieces({{4096, kMiB}}),
                                           [&](const Outcome&) { ended.set_value(); }));
  const auto first = std::make_shared<Puppet>(node, 1, queue);
  const auto second = std::make_shared<Puppet>(node, 1, queue);
  bool is_second_idle = false;
  first->on_poll = [&](Puppet& self) {
    if (!is_second_idle) return Endpoint::kAgain;
    self.close();
    self.chunks.front().complete(wire::Answer::kLent);
    return Endpoint::Wait{};
  };
  second->on_poll = [&](Puppet& self) {
    is_second_idle = true;
    for (ChunkRequest& chunk : std::exchange(self.chunks, {})) chunk.complete(wire::Answer::kHeld);
    return Endpoint::Wait{};
  };
  workers.add(first, nullptr, {});
  workers.add(second, nullptr, {});
  EXPECT_TRUE(comes(ended));
  second->close();
  finish();
}

// One session's queue, whose endpoint the test drives.
struct Reading {
  explicit Reading(const std::shared_ptr<Intake>& intake, protocol::SessionId session = 1)
      : queue(std::make_shared<ChunkQueue>(intake, session)) {}

  std::shared_ptr<Transfer> add(wire::RequestId request, std::uint64_t bytes, Time deadline = kNever) {
    auto transfer = std::make_shared<Transfer>(
        Layout::of_pieces({{4096, bytes}}), [this, request](const Outcome&) { ended.push_back(request); },
        nullptr, deadline);
    queue->add(request, transfer);
    return transfer;
  }

  std::deque<ChunkRequest>& feed() {
    queue->feed(*endpoint);
    return endpoint->chunks;
  }

  /// Moves chunks, each in that time, until none is left.
  void move(int most = 1000, Duration each = {}) {
    for (; most > 0 && !feed().empty(); --most) {
      std::this_thread::sleep_for(each);
      endpoint->chunks.front().complete(wire::Answer::kHeld);
      endpoint->chunks.pop_front();
    }
  }

  std::vector<wire::RequestId> ended;
  std::shared_ptr<ChunkQueue> queue;
  std::shared_ptr<Puppet> endpoint = std::make_shared<Puppet>(nullptr, 1);
};

class Chunks : public testing::Test {
 protected:
  using Requests = std::vector<wire::RequestId>;
  static constexpr Duration kSlow = std::chrono::milliseconds(110);

  std::shared_ptr<Intake> intake = std::make_shared<Intake>();
  Reading reading{intake};
};

TEST_F(Chunks, TheOldestFinishesFirstAndASmallOnePasses) {
  for (const wire::RequestId request : {1, 2, 3}) reading.add(request, 8 * kMiB);
  reading.move(2);
  reading.add(4, kMiB);
  reading.move(7);
  EXPECT_EQ(reading.ended, (Requests{4, 1}));
  reading.move(8);
  EXPECT_EQ(reading.ended, (Requests{4, 1, 2}));
}

TEST_F(Chunks, SmallOnesDoNotStarveTheOldest) {
  reading.add(1, 8 * kMiB);
  for (wire::RequestId request = 2; request < 100; ++request) reading.add(request, kMiB);
  reading.move(16);
  EXPECT_EQ(std::ranges::count(reading.ended, 1U), 1);
}

TEST_F(Chunks, OneThatCannotMakeItsDeadlineGoesLast) {
  reading.add(1, 200 * kMiB, Clock::now() + std::chrono::seconds(10));
  reading.add(2, 200 * kMiB, Clock::now() + std::chrono::hours(1));
  reading.move(1, kSlow);
  reading.move();
  EXPECT_EQ(reading.ended, (Requests{2, 1}));
}

TEST_F(Chunks, OtherSessionsYieldToATransferAtRiskUntilItEnds) {
  Reading other(intake, 2);
  other.add(1, 100 * kMiB);
  const auto at_risk = reading.add(1, 200 * kMiB, Clock::now() + std::chrono::seconds(10));
  reading.move(1, kSlow);
  EXPECT_GT(reading.feed().front()->needed_pace, 0);
  EXPECT_EQ(other.feed().front()->range.length, 8 * kKiB);
  at_risk->stop();
  other.move(1);
  EXPECT_EQ(other.feed().front()->range.length, kMiB);
}

TEST(RightOfWay, GoesToTheOldestThatTheLinkCanSave) {
  RightOfWay link;
  const Time start = Clock::now();
  const Time now = start + std::chrono::milliseconds(100);
  link.count(0, start);
  link.count(10, now);
  ASSERT_DOUBLE_EQ(link.pace(now), 100);
  const auto gate = std::make_shared<Gate>([] {});
  const auto wins = [&](protocol::SessionId session, double needed_pace) {
    link.bid({session, needed_pace, start + Duration(session), gate}, now);
    return !link.must_yield(session, now);
  };
  EXPECT_TRUE(wins(1, 300));
  EXPECT_TRUE(wins(4, 70)) << "the oldest is past saving";
  EXPECT_FALSE(wins(2, 95)) << "that is too close a call";
  EXPECT_TRUE(wins(3, 70));
  EXPECT_TRUE(wins(3, 110));
  EXPECT_FALSE(wins(4, 70)) << "the winner has the benefit of the doubt";
}

// What the window settles at, on a link of that many bytes a second.
std::uint64_t window_for(double pace, Duration round_trip) {
  Window window;
  for (int chunk = 0; chunk < 1000; ++chunk) {
    const std::uint64_t in_flight = std::min(window.bytes(), 64 * kMiB);
    const Seconds queued(static_cast<double>(chunk == 0 ? 256 * kKiB : in_flight) / pace);
    window.note(std::min(in_flight / 2, kMiB), in_flight,
                std::max(round_trip, std::chrono::duration_cast<Duration>(queued)));
  }
  return window.bytes();
}

TEST(Window, IsShortOnASlowLinkAndFillsAFastOrLongOne) {
  EXPECT_LT(window_for(10e6, {}), 2 * kMiB);
  EXPECT_GE(window_for(10e9, {}), 64 * kMiB);
  EXPECT_GE(window_for(100e6, std::chrono::milliseconds(200)), 20 * kMiB);
}

TEST_F(Chunks, TheBytesInFlightHaveABoundForTheNodeThatStopsNoSession) {
  Reading other(intake, 2);
  reading.endpoint->window = other.endpoint->window = 1000;
  reading.add(1, 1000 * kMiB);
  other.add(1, 1000 * kMiB);
  EXPECT_EQ(reading.feed().size(), Intake::kMostBytesInFlight / kMiB);
  EXPECT_EQ(other.feed().size(), 1U);
  reading.endpoint->chunks.clear();
  EXPECT_EQ(intake->bytes_in_flight, 8 * kKiB);
}

TEST_F(Chunks, OneThatIsDroppedIsAskedForAgain) {
  reading.add(1, 3 * kMiB);
  reading.move(1);
  reading.feed().clear();
  ASSERT_EQ(reading.feed().front()->range.offset, kMiB);
  reading.move();
  EXPECT_EQ(reading.ended, Requests{1});
}

TEST_F(Chunks, AGrowingTransferWaitsAsideUntilMoreIsReady) {
  const auto growing = reading.add(1, 4 * kMiB);
  growing->set_ready(kMiB + 5);
  reading.add(2, 4 * kMiB);
  reading.move();
  EXPECT_EQ(reading.ended, Requests{2});
  EXPECT_FALSE(reading.queue->has_work());
  growing->set_ready(4 * kMiB);
  for (int again = 0; again < 2; ++again) reading.queue->add(1, growing);
  EXPECT_EQ(reading.feed().front()->range.offset, kMiB + 5);
  reading.move();
  EXPECT_EQ(reading.ended, (Requests{2, 1}));
}

}  // namespace
}  // namespace towline
