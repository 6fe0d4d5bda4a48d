// Callers that ask again and again with short timeouts, as a scheduler's loop does.
#include "engine_fixture.h"
#include "node_fixture.h"

namespace towline {
namespace {

TEST_P(Nodes, AReaderThatPollsFailsNoSender) {
  Options small = options();
  small.pool = 4 * kMiB;
  Node rank(small);
  for (const std::uint64_t size : {2 * kMiB, 32 * kMiB}) {
    const std::string key = cat(size);
    std::vector<char> sent = pattern(size);
    std::vector<char> landed(size);
    const auto poll = [&] {
      return attempt([&] { rank.take(key, {.timeout = Seconds(0.0005), .out = {{view_of(landed)}}}); });
    };
    EXPECT_TRUE(is_error(poll(), Code::kTimeout));
    const Op push = source.push({rank.address()}, key, {{view_of(sent)}}, {.copy = false});
    ASSERT_TRUE(becomes_true([&] { return rank.status(key) != DeliveryState::kUnknown; }));
    Outcome last;
    EXPECT_TRUE(becomes_true(
        [&] { return !is_error(last = poll(), Code::kTimeout) || (push.done() && end_of(push)); }));
    EXPECT_FALSE(last);
    EXPECT_FALSE(end_of(push));
    EXPECT_TRUE(landed == sent);
  }
}

}  // namespace

namespace protocol {
namespace {

class PollingTest : public EngineTest {
 protected:
  static constexpr std::uint64_t kOverPool = 9 * kMiB;

  PollingTest() { node->accept(kFirst, 5s, "sender:1"); }

  Op poll(std::uint64_t bytes) {
    return node->start(calls::take("key", {.timeout = 1ms, .out = {{new_tensor(bytes)}}}));
  }

  void announce(std::uint64_t bytes) {
    node->receive(kFirst, wire::Announce{1, 1, "key", "", "", manifest_of(bytes), 30'000, true});
  }

  void start_copy(std::uint64_t bytes) { grant(kFirst, sent<wire::Get>().at(0).request, bytes); }

  // What the sender has last been told of a failure.
  Outcome failure() {
    const auto told = sent<wire::Progress>();
    return told.empty() || told.back().step != wire::Step::kFailed ? std::nullopt : told.back().why;
  }
};

TEST_F(PollingTest, PollsOfAnAbsentPeerKeepThePauseBetweenDials) {
  for (const Duration timeout : {Duration::zero(), Duration(500us)}) {
    std::size_t dials = 0;
    for (int step = 0; step < 2000; ++step) {
      const Op op = node->start(calls::get("peer:1", "key", {.timeout = timeout}));
      dials += fail_dials();
      pass(1ms);
      ASSERT_TRUE(is_error(outcome_of(op), Code::kTimeout, "nobody listens"));
    }
    EXPECT_LE(dials, 20U);
    EXPECT_GE(dials, 9U) << "a peer that starts is found within the longest pause";
  }
}

TEST_F(PollingTest, AnAddressThatNobodyHasPolledForAWhileIsDialledAtOnce) {
  for (int round = 0; round < 2; ++round, pass(2s)) {
    std::size_t dials = 0;
    for (int step = 0; step < 10; ++step, dials += fail_dials()) get(0s);
    EXPECT_EQ(dials, 4U);
  }
}

TEST_F(PollingTest, ATakeThatEndsInMidCopyLeavesTheItemToThePool) {
  const Op first = poll(kMiB);
  announce(kMiB);
  start_copy(kMiB);
  pass(1ms);
  EXPECT_TRUE(is_error(outcome_of(first), Code::kTimeout));
  start_copy(kMiB);
  node->fetches.back().transfer->end(std::nullopt);
  EXPECT_EQ(sent<wire::Progress>().back().step, wire::Step::kCopied);
  const Op second = poll(kMiB);
  node->run_jobs();
  EXPECT_FALSE(outcome_of(second));
}

TEST_F(PollingTest, AnItemLargerThanThePoolWaitsForTheNextPoll) {
  poll(kOverPool);
  pass(10ms);
  announce(kOverPool);
  pass(10ms);
  ASSERT_FALSE(failure());

  const Op too_short = poll(kOverPool);
  start_copy(kOverPool);
  pass(10ms);
  EXPECT_TRUE(is_error(outcome_of(too_short), Code::kTimeout));
  ASSERT_FALSE(failure());

  const Op last = poll(kOverPool);
  start_copy(kOverPool);
  pass(1s);
  node->fetches.back().transfer->end(std::nullopt);
  EXPECT_FALSE(outcome_of(last)) << "it gets the time that the copy needs";
  EXPECT_EQ(sent<wire::Progress>().back().step, wire::Step::kCopied);
}

TEST_F(PollingTest, ButNotForAReaderThatHasStoppedOrNeverPolled) {
  announce(kOverPool);
  EXPECT_TRUE(is_error(failure(), Code::kPoolFull));
  poll(kOverPool);
  pass(1ms);
  announce(kOverPool);
  pass(4999ms);
  EXPECT_FALSE(failure());
  pass(1ms);
  EXPECT_TRUE(is_error(failure(), Code::kPoolFull));
}

}  // namespace
}  // namespace protocol
}  // namespace towline
