#include "engine_fixture.h"
#include "protocol/watches.h"

namespace towline::protocol {
namespace {

TEST_F(EngineTest, AGetEndsOnlyWhenItsCopyHasStopped) {
  const Op op = get(2s);
  Inside writer = copying(op);
  pass(2s);
  EXPECT_TRUE(is_stopped());
  EXPECT_FALSE(op.done());
  writer.reset();
  EXPECT_TRUE(is_error(outcome_of(op), Code::kTimeout, "the copy did not finish"));
  EXPECT_FALSE(sent<wire::Release>().at(0).consumed);
}

TEST_F(EngineTest, ACopyThatCannotBeStoppedIsUnfencedAndKeepsItsMemory) {
  const Op op = get(30s);
  Inside writer = copying(op);
  op.cancel_async();
  pass(kFenceTimeout);
  EXPECT_TRUE(is_error(outcome_of(op), Code::kUnfenced));
  EXPECT_TRUE(keeps_memory());
  EXPECT_TRUE(node->is_idle());
  writer.reset();
  EXPECT_FALSE(keeps_memory());
  EXPECT_TRUE(is_error(outcome_of(op), Code::kUnfenced));
}

TEST_F(EngineTest, APutEndsOnlyWhenItsLeasesAreRevoked) {
  const Op op = put();
  Inside reader = lease(kFirst);
  op.cancel_async();
  EXPECT_TRUE(node->leases.empty());
  EXPECT_TRUE(is_error(sent<wire::Deny>().at(0).why, Code::kExpired));
  EXPECT_FALSE(op.done());
  reader.reset();
  EXPECT_TRUE(is_error(outcome_of(op), Code::kCancelled));
}

TEST_F(EngineTest, ARevocationThatHangsIsUnfencedAndKeepsItsMemory) {
  const Op op = put();
  Inside reader = lease(kFirst);
  op.cancel_async();
  pass(kFenceTimeout);
  EXPECT_TRUE(is_error(outcome_of(op), Code::kUnfenced));
  EXPECT_TRUE(keeps_memory());
  reader.reset();
  EXPECT_FALSE(keeps_memory());
}

TEST_F(EngineTest, ALateConfirmationLeavesTheNewVersionAlone) {
  const Op earlier = put();
  Inside reader = lease(kFirst);
  const Op later = put();
  node->receive(kFirst, wire::Release{7, true});
  reader.reset();
  EXPECT_TRUE(is_error(outcome_of(earlier), Code::kExpired, "replaced"));
  EXPECT_EQ(node->state().ops.find(Filter{"key"}), std::vector{id_of(later)});
}

TEST_F(EngineTest, AWaitingReaderStepsInWhenAReadFails) {
  put();
  lease(kFirst);
  node->accept(kSecond, 5s);
  node->receive(kSecond, wire::Get{1, "key"});
  EXPECT_FALSE(node->leases.contains({kSecond, 1}));
  node->lose(kFirst, Error(Code::kPeerLost, "gone"));
  EXPECT_TRUE(node->leases.contains({kSecond, 1}));
}

TEST_F(EngineTest, ALiveReaderOutlastsTheTtlButNotMaxLease) {
  const Op op = put(1s);
  lease(kFirst);
  pass(59s);
  EXPECT_EQ(node->leases.size(), 1U);
  pass(1s);
  EXPECT_TRUE(node->leases.empty());
  EXPECT_TRUE(is_error(outcome_of(op), Code::kExpired, "ttl"));
}

TEST_F(EngineTest, SilenceEndsOneSessionAtPeerTimeout) {
  node->accept(kFirst, 5s);
  node->accept(kSecond, 5s);
  pass(4999ms, {kSecond});
  EXPECT_TRUE(node->hang_ups.empty());
  pass(1ms, {kSecond});
  EXPECT_EQ(node->hang_ups, std::vector{kFirst});
  EXPECT_EQ(sent<wire::Goodbye>().at(0).code, Code::kExpired);
}

TEST_F(EngineTest, HeartbeatsSuitTheStricterPeer) {
  node->accept(kFirst, 500ms);
  pass(1s);
  EXPECT_EQ(sent<wire::Heartbeat>().size(), 10U);
}

TEST_F(EngineTest, ANodeThatStalledListensBeforeItJudgesButOnlyOnce) {
  node->accept(kFirst, 5s);
  node->jump(60s);
  EXPECT_TRUE(node->hang_ups.empty());
  node->jump(60s);
  EXPECT_EQ(node->hang_ups.size(), 1U);
}

TEST_F(EngineTest, AGrantFromAnotherSessionIsIgnored) {
  const Op op = get(30s);
  open("peer:1", {kFirst});
  node->accept(kSecond, 5s);
  node->receive(kSecond, wire::Grant{id_of(op), manifest_of(kBulk)});
  node->receive(kSecond, wire::Deny{id_of(op), Error(Code::kNotFound, "no")});
  EXPECT_TRUE(node->fetches.empty());
  EXPECT_FALSE(op.done());
}

TEST_F(EngineTest, AnAddressIsDialledUntilTheDeadlineAndNoLonger) {
  const Op op = get(1s);
  std::size_t dials = 0;
  for (int step = 0; step < 3000; ++step, pass(1ms)) dials += fail_dials();
  EXPECT_EQ(dials, 10U);
  EXPECT_TRUE(is_error(outcome_of(op), Code::kTimeout, "nobody listens"));
  EXPECT_EQ(node->next_deadline(), kNever);
}

TEST_F(EngineTest, WhatWasHeldBackInVainGetsItsRoomWithoutAnyEvent) {
  stage("key", 5);
  node->run_jobs();
  const Op large = empty(4);
  const Op small = empty(1);
  EXPECT_FALSE(large.done() || small.done());
  EXPECT_EQ(node->next_deadline(), now + 1s);
  pass(1s);
  EXPECT_FALSE(outcome_of(small));
  EXPECT_FALSE(large.done());
}

TEST_F(EngineTest, OffersLeaveTheReceivingShareFree) {
  stage("key1", 6);
  const Op second = stage("key2", 1);
  EXPECT_EQ(node->jobs.size(), 1U);
  node->run_jobs();
  const Op received = node->start(calls::get("peer:1", "key", {}));
  open("peer:1", {kFirst});
  grant(kFirst, id_of(received), 2 * kMiB);
  pass(10s);
  EXPECT_TRUE(is_error(outcome_of(second), Code::kPoolFull,
                       "held by offer \"key1\" (6 MiB), received \"key\" (2 MiB)"));
}

TEST_F(EngineTest, TensorsOfferedWithoutACopyCountAsOffers) {
  const towline::Item item = empty(6).result();
  const Op offer = node->start(calls::put("key", item, {.copy = false}));
  const Op waiting = empty(1);
  EXPECT_FALSE(waiting.done());
  offer.cancel_async();
  EXPECT_FALSE(outcome_of(waiting));
}

TEST_F(EngineTest, APutThatIsCancelledWhileItCopiesIsNeverOffered) {
  const Op op = stage("key", 1);
  node->accept(kFirst, 5s);
  node->receive(kFirst, wire::Get{7, "key"});
  ASSERT_EQ(node->state().ops.find(Filter{"key"}), std::vector{id_of(op)});
  const std::shared_ptr<Transfer> copy = node->jobs.at(0)->transfer;
  Inside writer = std::make_unique<Gate::Pass>(copy->gate());
  op.cancel_async();
  copy->end(std::nullopt);
  writer.reset();
  EXPECT_TRUE(is_error(outcome_of(op), Code::kCancelled));
  EXPECT_TRUE(sent<wire::Grant>().empty());
  EXPECT_EQ(node->stats().offers + node->stats().pool_bytes_used, 0U);
}

TEST_F(EngineTest, ASilentProducersRoomReturnsAtPeerTimeout) {
  node->accept(kFirst, 5s, "producer:1");
  node->receive(kFirst, wire::Announce{1, 1, "key", "", "", manifest_of(8 * kMiB), 600'000, true});
  Inside writer = grant(kFirst, sent<wire::Get>().at(0).request, 8 * kMiB);
  const Op waiting = empty(8);
  pass(5s, {});
  EXPECT_TRUE(is_stopped());
  EXPECT_FALSE(waiting.done()) << "not while a thread may be writing";
  writer.reset();
  EXPECT_FALSE(outcome_of(waiting));
}

TEST_F(EngineTest, AWedgedSenderLosesItsRoomAfterItsOwnDeadline) {
  node->accept(kFirst, 5s, "producer:1");
  node->receive(kFirst, wire::Announce{1, 1, "key", "", "", manifest_of(1), 30'000, false});
  EXPECT_EQ(sent<wire::Progress>().at(0).step, wire::Step::kReserved);
  pass(31s);
  EXPECT_EQ(node->state().deliveries.state("key", now), DeliveryState::kFailed);
}

TEST_F(EngineTest, ARefusedPushLetsGoOfAllRanksAndAsksThemInOneOrder) {
  const OpId push = id_of(node->start(calls::push({"a:1", "b:1"}, "key", {}, {.copy = false})));
  open("a:1", {kFirst, {}, 900});
  open("b:1", {kSecond, {}, 100});
  std::map<SessionId, wire::RequestId> requests;
  for (const auto& [session, announce] : sent_to<wire::Announce>()) requests[session] = announce.request;
  node->receive(kFirst, wire::Progress{requests.at(kFirst), push, wire::Step::kReserved});
  node->receive(kSecond, wire::Progress{requests.at(kSecond), push, wire::Step::kWaiting,
                                        Error(Code::kPoolFull, "no room")});
  ASSERT_EQ(node->frames.size(), 3U);
  for (const std::size_t at : {0, 1})
    EXPECT_EQ(std::get<wire::Settle>(node->frames[at].message()).verdict, wire::Verdict::kRetrying);
  const auto [session, announce] = sent_to<wire::Announce>().at(0);
  EXPECT_EQ(session, kSecond) << "the lower incarnation, whatever the caller's order";
  node->receive(kSecond, wire::Progress{announce.request, push, wire::Step::kReserved});
  EXPECT_EQ(sent_to<wire::Announce>().at(0).first, kFirst);
}

TEST_F(EngineTest, ATakeKeepsItsDeadlineWhileItCopiesOutOfThePool) {
  node->accept(kFirst, 5s, "producer:1");
  node->receive(kFirst, wire::Announce{1, 1, "key", "", "", manifest_of(kBulk), 30'000, true});
  grant(kFirst, sent<wire::Get>().at(0).request);
  node->fetches.at(0).transfer->end(std::nullopt);

  const Op take = node->start(calls::take("key", {.timeout = 10s, .out = {{new_tensor(kBulk)}}}));
  Gate& gate = node->jobs.at(0)->transfer->gate();
  pass(9s);
  EXPECT_FALSE(gate.is_closed());
  pass(1s);
  EXPECT_TRUE(gate.is_closed());
  EXPECT_TRUE(is_error(outcome_of(take), Code::kTimeout));
}

TEST_F(EngineTest, AGetThatDoesNotWaitLetsALiveSourcePrepareItsGrant) {
  const Op op = get(0s);
  open("peer:1", {kFirst});
  pass(59s);
  EXPECT_FALSE(op.done());
  pass(1s);
  EXPECT_TRUE(is_error(outcome_of(op), Code::kTimeout));
}

TEST_F(EngineTest, WatchesAreBoundedAtBothEnds) {
  const std::vector<std::string> addresses{"peer:1"};
  const auto watch = [&] { return node->start(calls::watch(&addresses, [](const Event& /*event*/) {})); };
  node->accept(kFirst, 5s);
  for (wire::RequestId request = 1; request <= watches::kMaxWatches; ++request) {
    node->receive(kFirst, wire::Subscribe{request});
    ASSERT_FALSE(watch().done());
  }
  EXPECT_TRUE(node->is_open(kFirst));
  node->receive(kFirst, wire::Subscribe{0});
  EXPECT_EQ(sent<wire::Goodbye>().at(0).message, "a node may have at most 1024 watches here");
  EXPECT_TRUE(is_error(outcome_of(watch()), Code::kUnavailable, "the limit is 1024"));
}

TEST_F(EngineTest, APeersRanksAndNoticesAreCheckedAsACallersWouldBe) {
  SessionId session = 0;
  for (const wire::Message& message : {wire::Message(wire::Roster{{"no address"}}),
                                       wire::Message(wire::Roster{std::vector<std::string>(1025, "rank:1")}),
                                       wire::Message(wire::Notice{.key = std::string(4097, 'k')})}) {
    node->accept(++session, 5s);
    node->receive(session, message);
    EXPECT_EQ(sent<wire::Goodbye>().at(0).code, Code::kRefused);
  }
}

TEST_F(EngineTest, OneSessionCannotQueueWithoutBound) {
  node->accept(kFirst, 5s);
  node->turn([](Engine& engine) {
    for (wire::RequestId request = 0; request <= kMaxRequestsPerSession; ++request)
      engine.received(kFirst, wire::Get{request, "key"});
  });
  EXPECT_EQ(sent<wire::Deny>().at(0).request, kMaxRequestsPerSession);
}

}  // namespace
}  // namespace towline::protocol
