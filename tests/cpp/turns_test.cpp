// One event that concerns very many records is spread over turns, and heartbeats go out between them.
#include "engine_fixture.h"

namespace towline::protocol {
namespace {

class TurnsTest : public EngineTest {
 protected:
  static constexpr std::size_t kMany = 100'000;
  static constexpr std::size_t kMostInATurn = 1024;
  /// Between the heartbeats of the second session.
  static constexpr Duration kBeat = 10ms;

  TurnsTest() { node->accept(kSecond, 5 * kBeat); }

  void start_gets(Seconds timeout, Code ending) {
    for (std::size_t count = 0; count < kMany; ++count) {
      node->start(calls::get("peer:1", "key", {.timeout = timeout, .group = "group"}));
      if (count == 0) open("peer:1", {kFirst});
    }
    node->frames.clear();
    witness_ = node->start(calls::get("peer:1", "key", {.timeout = timeout, .group = "group"}));
    ending_ = ending;
  }

  std::size_t gets() const { return node->state().ops.count(Role::kPull); }

  // Takes one turn for each heartbeat, until `left()` is zero. The event has had the first.
  template <class Count>
  void expect_spread(const Count& left) {
    for (std::size_t before = kMany; before > 0;) {
      ASSERT_LE(before - std::min(before, left()), kMostInATurn);
      before = left();
      node->frames.clear();
      node->jump(kBeat, {kFirst, kSecond});
      ASSERT_EQ(std::ranges::count(node->frames, kSecond, &RecordingExecutor::Frame::session), 1);
      ASSERT_TRUE(before == 0 || left() < before) << "each turn goes on with the work";
    }
    if (witness_) {
      EXPECT_TRUE(is_error(outcome_of(*witness_), ending_));
    }
  }

 private:
  std::optional<Op> witness_;
  Code ending_{};
};

TEST_F(TurnsTest, ACancelOfManyOperations) {
  start_gets(30s, Code::kCancelled);
  node->turn([](Engine& engine) {
    const Filter filter{.group = "group"};
    engine.cancel(filter, engine.state().ops.find(filter), by_the_caller());
  });
  EXPECT_EQ(node->next_deadline(), now) << "the rest waits for no timer";
  expect_spread([&] { return gets(); });
}

TEST_F(TurnsTest, TheLossOfASessionWithManyOperations) {
  start_gets(30s, Code::kPeerLost);
  node->lose(kFirst, Error(Code::kPeerLost, "gone"));
  expect_spread([&] { return gets(); });
}

TEST_F(TurnsTest, ManyDeadlinesAtOnce) {
  start_gets(kBeat, Code::kTimeout);
  expect_spread([&] { return gets(); });
}

TEST_F(TurnsTest, ACancelOfAKeyThatManyTakesWaitFor) {
  for (std::size_t count = 0; count < kMany; ++count) node->start(calls::take("key", {}));
  node->accept(kFirst, 5s, "sender:1");
  node->receive(kFirst, wire::Announce{1, 1, "key", "", "", manifest_of(1), 30'000, false});
  node->receive(kFirst, wire::Cancel{2, "key"});
  expect_spread([&] { return node->state().ops.count(Role::kTake); });
}

TEST_F(TurnsTest, ADeliveryThatSuitsNoneOfManyTakes) {
  for (std::size_t count = 0; count < kMany; ++count) node->start(calls::take("key", {.content = "other"}));
  node->accept(kFirst, 5s, "sender:1");
  node->receive(kFirst, wire::Announce{1, 1, "key", "", "", manifest_of(1), 30'000, false});
  // The announcement itself is no step of the turn.
  EXPECT_GE(node->state().ops.count(Role::kTake), kMany - kMostInATurn - 1);
}

TEST_F(TurnsTest, OneKeyHasOnlySoManySenders) {
  node->accept(kFirst, 5s, "sender:1");
  node->turn([](Engine& engine) {
    for (wire::RequestId request = 1; request <= 4097; ++request)
      engine.received(kFirst, wire::Announce{request, request, "key", "", "", manifest_of(1), 30'000, false});
  });
  const wire::Progress refusal = sent<wire::Progress>().at(0);
  EXPECT_EQ(refusal.request, 4097U);
  EXPECT_TRUE(is_error(refusal.why, Code::kUnavailable, "4096 pushes of one key"));
}

TEST_F(TurnsTest, APutForManyWaitingReadersAndThenTheirLoss) {
  node->accept(kFirst, 5s);
  node->turn([](Engine& engine) {
    for (wire::RequestId request = 1; request <= kMany; ++request)
      engine.received(kFirst, wire::Get{request, "key"});
  });
  node->start(calls::put("key", {{new_tensor(1)}}, {.readers = kMany, .copy = false}));
  // The put serves the first reader itself.
  EXPECT_GT(node->state().leases.active, 0U);
  EXPECT_LE(node->state().leases.active, kMostInATurn + 1);
  while (node->state().leases.waiting > 0) node->jump({});
  EXPECT_EQ(node->state().leases.active, kMany);
  node->lose(kFirst, Error(Code::kPeerLost, "gone"));
  expect_spread([&] { return node->state().leases.active; });
}

}  // namespace
}  // namespace towline::protocol
