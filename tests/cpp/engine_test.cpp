#include "engine_fixture.h"

namespace towline::protocol {
namespace {

TEST_F(EngineTest, AGetEndsOnlyWhenItsCopyHasStopped) {
  copying(1, 2s);
  pass(2s);
  EXPECT_EQ(taken<StopPull>().size(), 1U);
  EXPECT_TRUE(taken<Finish>().empty());
  engine.pull_ended(1, std::nullopt);
  EXPECT_TRUE(is_error(finished(1), Code::kTimeout, "the copy did not finish"));
  EXPECT_FALSE(sent<wire::Release>().at(0).consumed);
}

TEST_F(EngineTest, ACopyThatCannotBeStoppedIsUnfencedAndKeepsItsMemory) {
  copying(1, 30s);
  engine.cancel(1, Error(Code::kCancelled, "stop"));
  pass(kFenceTimeout);
  EXPECT_TRUE(is_error(finished(1), Code::kUnfenced));
  EXPECT_TRUE(taken<Forget>().empty());
  EXPECT_TRUE(engine.is_idle());
  engine.pull_ended(1, std::nullopt);
  EXPECT_EQ(taken<Forget>().size(), 1U);
  EXPECT_TRUE(taken<Finish>().empty());
}

TEST_F(EngineTest, APutEndsOnlyWhenItsLeasesAreRecalled) {
  engine.put(1, {{"key"}, 1, 300s});
  const RemoteRequestId claim = lease(kFirst);
  engine.cancel(1, Error(Code::kCancelled, "stop"));
  EXPECT_EQ(taken<Recall>().size(), 1U);
  EXPECT_EQ(sent<wire::Deny>().at(0).code, Code::kExpired);
  EXPECT_TRUE(taken<Finish>().empty());
  engine.recalled(claim);
  EXPECT_TRUE(is_error(finished(1), Code::kCancelled));
}

TEST_F(EngineTest, ARecallThatHangsIsUnfencedAndKeepsItsMemory) {
  engine.put(1, {{"key"}, 1, 300s});
  const RemoteRequestId claim = lease(kFirst);
  engine.cancel(1, Error(Code::kCancelled, "stop"));
  pass(kFenceTimeout);
  EXPECT_TRUE(is_error(finished(1), Code::kUnfenced));
  EXPECT_TRUE(taken<Forget>().empty());
  engine.recalled(claim);
  EXPECT_EQ(taken<Forget>().size(), 1U);
}

TEST_F(EngineTest, ALateConfirmationLeavesTheNewVersionAlone) {
  engine.put(1, {{"key"}, 1, 300s});
  const RemoteRequestId claim = lease(kFirst);
  engine.put(2, {{"key"}, 1, 300s});
  engine.received(kFirst, wire::Release{claim.request, true});
  engine.recalled(claim);
  EXPECT_TRUE(is_error(finished(1), Code::kExpired, "replaced"));
  EXPECT_EQ(engine.find({"key"}), std::vector<OpId>{2});
}

TEST_F(EngineTest, AWaitingReaderStepsInWhenAReadFails) {
  engine.put(1, {{"key"}, 1, 300s});
  lease(kFirst);
  engine.accepted(kSecond, 5s);
  engine.received(kSecond, wire::Get{1, "key"});
  EXPECT_TRUE(taken<Lend>().empty());
  engine.closed(kFirst, Error(Code::kPeerLost, "gone"));
  EXPECT_EQ(taken<Lend>().at(0).claim.session, kSecond);
}

TEST_F(EngineTest, ALiveReaderOutlastsTheTtlButNotMaxLease) {
  engine.put(1, {{"key"}, 1, 1s});
  const RemoteRequestId claim = lease(kFirst);
  pass(59s);
  EXPECT_TRUE(taken<Recall>().empty());
  pass(1s);
  EXPECT_EQ(taken<Recall>().size(), 1U);
  engine.recalled(claim);
  EXPECT_TRUE(is_error(finished(1), Code::kExpired, "ttl"));
}

TEST_F(EngineTest, SilenceEndsOneSessionAtPeerTimeout) {
  engine.accepted(kFirst, 5s);
  engine.accepted(kSecond, 5s);
  pass(4999ms, {kSecond});
  EXPECT_TRUE(taken<HangUp>().empty());
  pass(1ms, {kSecond});
  EXPECT_EQ(taken<HangUp>().at(0).session, kFirst);
  EXPECT_EQ(sent<wire::Goodbye>().at(0).code, Code::kExpired);
}

TEST_F(EngineTest, HeartbeatsSuitTheStricterPeer) {
  engine.accepted(kFirst, 500ms);
  pass(1s);
  EXPECT_EQ(sent<wire::Heartbeat>().size(), 10U);
}

TEST_F(EngineTest, ANodeThatStalledListensBeforeItJudgesButOnlyOnce) {
  engine.accepted(kFirst, 5s);
  jump(60s);
  EXPECT_TRUE(taken<HangUp>().empty());
  jump(60s);
  EXPECT_EQ(taken<HangUp>().size(), 1U);
}

TEST_F(EngineTest, AGrantFromAnotherSessionIsIgnored) {
  engine.get(1, {"peer:1", {"key"}, 30s, false});
  engine.opened("peer:1", {kFirst}, 5s);
  engine.accepted(kSecond, 5s);
  engine.received(kSecond, wire::Grant{.request = 1});
  engine.received(kSecond, wire::Deny{.request = 1});
  EXPECT_TRUE(taken<StartPull>().empty());
  EXPECT_TRUE(taken<Finish>().empty());
}

TEST_F(EngineTest, AnAddressIsDialledUntilTheDeadlineAndNoLonger) {
  engine.get(1, {"peer:1", {"key"}, 1s, false});
  int dials = 0;
  for (int step = 0; step < 3000; ++step, pass(1ms)) {
    for (const Dial& dial : taken<Dial>()) {
      ++dials;
      engine.dial_failed(dial.address, Error(Code::kUnavailable, "nobody listens"), false);
    }
  }
  EXPECT_EQ(dials, 10);
  EXPECT_TRUE(is_error(finished(1), Code::kTimeout, "nobody listens"));
  EXPECT_EQ(engine.next_deadline(), kNever);
}

TEST_F(EngineTest, WhatWasHeldBackInVainGetsItsRoomWithoutAnyEvent) {
  reserve(1, Use::kOffer, 5);
  EXPECT_EQ(taken<Reserved>().size(), 1U);
  reserve(2, Use::kTensor, 4);
  reserve(3, Use::kTensor, 1);
  EXPECT_TRUE(taken<Reserved>().empty());
  EXPECT_EQ(engine.next_deadline(), now + 1s);
  pass(1s);
  EXPECT_EQ(taken<Reserved>().at(0).op, 3U);
}

TEST_F(EngineTest, OffersLeaveTheReceivingShareFree) {
  reserve(1, Use::kOffer, 6);
  reserve(2, Use::kOffer, 1);
  EXPECT_EQ(taken<Reserved>().size(), 1U);
  engine.get(3, {"peer:1", {"key"}, 30s, true});
  engine.opened("peer:1", {kFirst}, 5s);
  engine.received(kFirst, wire::Grant{.request = 3, .manifest = {{{"", {}, {2 * kMiB}}}, ""}});
  EXPECT_EQ(taken<Reserved>().at(0).op, 3U);
  pass(10s);
  EXPECT_TRUE(
      is_error(finished(2), Code::kPoolFull, "held by offer \"key1\" (6 MiB), received \"key\" (2 MiB)"));
}

TEST_F(EngineTest, TensorsOfferedWithoutACopyCountAsOffers) {
  engine.put(1, {{"key"}, 1, 300s, {{0, 6 * kMiB}}});
  reserve(2, Use::kTensor, 1);
  EXPECT_TRUE(taken<Reserved>().empty());
  engine.cancel(1, Error(Code::kCancelled, "stop"));
  EXPECT_EQ(taken<Reserved>().size(), 1U);
}

TEST_F(EngineTest, APutThatIsCancelledWhileItCopiesIsNeverOffered) {
  reserve(1, Use::kOffer, 1);
  EXPECT_EQ(taken<Reserved>().size(), 1U);
  ASSERT_EQ(engine.find({"key1"}), std::vector<OpId>{1});
  engine.cancel(1, Error(Code::kCancelled, "stop"));
  EXPECT_TRUE(fails_with(Code::kCancelled, "copied", [&] { engine.put(2, {{"key1"}, 1, 300s}, 1); }));
  EXPECT_TRUE(engine.find({}).empty());
}

TEST_F(EngineTest, ASilentProducersRoomReturnsAtPeerTimeout) {
  engine.accepted(kFirst, 5s);
  engine.introduced(kFirst, "producer:1", {});
  const Manifest whole_pool{{{"", {}, {8 * kMiB}}}, ""};
  engine.received(kFirst, wire::Announce{1, 1, "key", "", "", whole_pool, 600'000, true});
  const OpId copy = sent<wire::Get>().at(0).request;
  engine.received(kFirst, wire::Grant{copy, whole_pool});
  reserve(engine.new_id(), Use::kTensor, 8);
  pass(5s, {});
  EXPECT_EQ(taken<StopPull>().size(), 1U);
  EXPECT_TRUE(taken<Reserved>().empty()) << "not while a thread may be writing";
  engine.pull_ended(copy, std::nullopt);
  EXPECT_EQ(taken<Reserved>().size(), 1U);
}

TEST_F(EngineTest, AWedgedSenderLosesItsRoomAfterItsOwnDeadline) {
  engine.accepted(kFirst, 5s);
  engine.introduced(kFirst, "producer:1", {});
  engine.received(kFirst, wire::Announce{1, 1, "key", "", "", {}, 30'000, false});
  EXPECT_EQ(sent<wire::Progress>().at(0).step, wire::Step::kReserved);
  pass(31s);
  EXPECT_EQ(engine.state("key"), DeliveryState::kFailed);
}

TEST_F(EngineTest, ARefusedPushLetsGoOfAllRanksAndAsksThemInOneOrder) {
  engine.push(engine.new_id(), {{"key"}}, {{"a:1", "b:1"}, "", std::make_shared<Manifest>(), 30s});
  engine.opened("a:1", {kFirst, {}, 900}, 5s);
  engine.opened("b:1", {kSecond, {}, 100}, 5s);
  const auto tried = sent<wire::Announce>();
  ASSERT_EQ(tried.size(), 2U);
  engine.received(kFirst, wire::Progress{tried[1].request, wire::Step::kReserved});
  engine.received(kSecond, wire::Progress{tried[0].request, wire::Step::kWaiting});
  const auto next = taken<Send>();
  ASSERT_EQ(next.size(), 3U);
  EXPECT_EQ(std::get<wire::Settle>(next[0].message).verdict, wire::Verdict::kRetrying);
  EXPECT_EQ(std::get<wire::Settle>(next[1].message).verdict, wire::Verdict::kRetrying);
  EXPECT_EQ(next[2].session, kSecond) << "the lower incarnation, whatever the caller's order";
  engine.received(kSecond,
                  wire::Progress{std::get<wire::Announce>(next[2].message).request, wire::Step::kReserved});
  EXPECT_EQ(taken<Send>().at(0).session, kFirst);
}

TEST_F(EngineTest, ATakeKeepsItsDeadlineWhileItCopiesOutOfThePool) {
  const Manifest item{{{"", {}, {100}}}, ""};
  engine.accepted(kFirst, 5s);
  engine.introduced(kFirst, "producer:1", {});
  engine.received(kFirst, wire::Announce{1, 1, "key", "", "", item, 30'000, true});
  const OpId fill = sent<wire::Get>().at(0).request;
  engine.received(kFirst, wire::Grant{fill, item});
  engine.pull_ended(fill, std::nullopt);
  ASSERT_FALSE(finished(fill));

  engine.take(engine.new_id(), {"key", "", std::make_shared<Manifest>(item), now + 10s});
  ASSERT_EQ(taken<Hand>().size(), 1U);
  pass(9s);
  EXPECT_TRUE(taken<StopPull>().empty());
  pass(1s);
  EXPECT_EQ(taken<StopPull>().size(), 1U);
}

TEST_F(EngineTest, AGetThatDoesNotWaitLetsALiveSourcePrepareItsGrant) {
  engine.get(1, {"peer:1", {"key"}, 0s, false});
  engine.opened("peer:1", {kFirst}, 5s);
  pass(59s);
  EXPECT_TRUE(taken<Finish>().empty());
  pass(1s);
  EXPECT_TRUE(is_error(finished(1), Code::kTimeout));
}

TEST_F(EngineTest, WatchesAreBoundedAtBothEnds) {
  engine.accepted(kFirst, 5s);
  for (wire::RequestId request = 1; request <= Watches::kMaxWatches; ++request) {
    engine.received(kFirst, wire::Subscribe{request});
    engine.watch(engine.new_id(), {"peer:1"});
  }
  EXPECT_TRUE(engine.is_open(kFirst));
  engine.received(kFirst, wire::Subscribe{0});
  EXPECT_EQ(sent<wire::Goodbye>().at(0).message, "a node may have at most 1024 watches here");
  EXPECT_TRUE(fails_with(Code::kUnavailable, "the limit is 1024",
                         [&] { engine.watch(engine.new_id(), {"peer:1"}); }));
}

TEST_F(EngineTest, APeersRanksAndNoticesAreCheckedAsACallersWouldBe) {
  for (const wire::Message& message : {wire::Message(wire::Roster{{"no address"}}),
                                       wire::Message(wire::Roster{std::vector<std::string>(1025, "rank:1")}),
                                       wire::Message(wire::Notice{.key = std::string(4097, 'k')})}) {
    engine.accepted(kFirst, 5s);
    engine.received(kFirst, message);
    EXPECT_EQ(sent<wire::Goodbye>().at(0).code, Code::kRefused);
  }
}

TEST_F(EngineTest, OneSessionCannotQueueWithoutBound) {
  engine.accepted(kFirst, 5s);
  for (wire::RequestId request = 0; request <= kMaxRequestsPerSession; ++request) {
    engine.received(kFirst, wire::Get{request, "key"});
  }
  EXPECT_EQ(sent<wire::Deny>().at(0).request, kMaxRequestsPerSession);
}

}  // namespace
}  // namespace towline::protocol
