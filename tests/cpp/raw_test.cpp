// Reads and writes by address, under a virtual clock.
#include "engine_fixture.h"
#include "protocol/regions.h"
#include "protocol/writes.h"

namespace towline::protocol {
namespace {

class RawTest : public EngineTest {
 protected:
  RawTest() { node->expose(region, true); }

  // The target's clock is a day ahead of the writer's.
  std::uint64_t target_clock(Duration later = {}) const { return to_wire(now + 24h + later); }

  Op write(Seconds timeout, std::uint64_t length = kBulk) {
    const std::uint64_t there = 8;
    Op op = node->start(
        calls::transfer(Verb::kWrite, "peer:1", {{&region.offset, 1}, {&there, 1}, {&length, 1}}, {timeout}));
    if (!node->is_open(kFirst)) open("peer:1", {.session = kFirst, .clock = target_clock()});
    return op;
  }

  // The latest permit that the target has been sent.
  std::uint64_t permit() {
    for (const wire::Write& first : sent<wire::Write>()) permit_ = std::max(permit_, first.permit);
    for (const wire::Permit& renewal : sent<wire::Permit>()) permit_ = std::max(permit_, renewal.until);
    return permit_;
  }

  // Lets time pass until the operation has ended.
  Outcome ends(const Op& op) {
    for (int step = 0; step < 10'000 && !op.done(); ++step) pass(1ms);
    return outcome_of(op);
  }

  // A peer's write, which has started to land.
  Inside landing(Range piece, std::vector<Note> notes = {}) {
    node->accept(kSecond, 5s, "writer:1");
    node->receive(kSecond, wire::Write{7, to_wire(kNever), {{piece}}, std::move(notes)});
    return grant(kSecond, sent<wire::Get>().at(0).request);
  }

  std::vector<char> memory = pattern(kBulk + 8);
  const Range region{reinterpret_cast<std::uint64_t>(memory.data()), kBulk};

 private:
  std::uint64_t permit_ = 0;
};

TEST_F(RawTest, APermitEndsOnTheTargetsClockAndIsRenewed) {
  write(30s);
  for (int second = 0; second < 10; ++second, pass(1s)) {
    EXPECT_GT(permit(), target_clock(writes::kPermit / 2));
    EXPECT_LE(permit(), target_clock(writes::kPermit));
  }
}

TEST_F(RawTest, AnOldReadingOfAClockThatRunsSlowIsNotOvertaken) {
  constexpr std::uint64_t kReading = 5;
  EXPECT_LE(PeerClock(kReading, now).at_least(now + 1000s), kReading + to_wire(Time(999s)));
}

TEST_F(RawTest, ADelayedHeartbeatDoesNotShortenThePermit) {
  write(30s);
  node->receive(kFirst, wire::Heartbeat{target_clock(-10s)});
  pass(2s);
  EXPECT_GT(permit(), target_clock(writes::kPermit / 2));
}

TEST_F(RawTest, ATimeoutIsReportedOnlyOnceThePermitHasLapsed) {
  EXPECT_TRUE(is_error(ends(write(2s)), Code::kTimeout, "did not confirm"));
  EXPECT_GT(target_clock(), permit());
}

TEST_F(RawTest, SoIsALostConnection) {
  const Op op = write(30s);
  pass(600ms);
  node->lose(kFirst, Error(Code::kPeerLost, "reset"));
  EXPECT_TRUE(is_error(ends(op), Code::kPeerLost, "reset"));
  EXPECT_GT(target_clock(), permit());
}

TEST_F(RawTest, TheTargetsWordEndsTheWaitEarly) {
  const Op op = write(30s);
  op.cancel_async();
  EXPECT_EQ(sent<wire::Revoke>().size(), 1U);
  EXPECT_FALSE(op.done());
  node->receive(kFirst, wire::Written{id_of(op), permit_lapsed()});
  EXPECT_TRUE(is_error(outcome_of(op), Code::kCancelled, "by the caller"));
}

TEST_F(RawTest, WritesToASilentTargetWaitOutOnePermitTogether) {
  const Op later = write(30s);
  write(30s);
  const Op failing = write(1s);
  const Time started = now;
  EXPECT_TRUE(is_error(ends(failing), Code::kTimeout));
  later.cancel_async();
  EXPECT_TRUE(is_error(ends(later), Code::kCancelled));
  EXPECT_LE(now - started, 1s + writes::kPermit + 2 * writes::kGrace);
  EXPECT_GT(target_clock(), permit());
  node->receive(kFirst, wire::Written{id_of(failing), permit_lapsed()});
  pass(100ms);
  EXPECT_GT(permit(), target_clock()) << "the target has answered, and a write is still wanted";
}

TEST_F(RawTest, NoRenewalFollowsARevokeThatFoundNoMemory) {
  write(30s);
  const Op failing = write(30s);
  node->time += 900ms;
  node->failing_frames = 1;
  node->turn([&](Engine& engine) {
    engine.cancel(id_of(failing), by_the_caller());
    engine.tick();
  });
  EXPECT_FALSE(node->is_open(kFirst));
  EXPECT_TRUE(is_error(ends(failing), Code::kCancelled));
  EXPECT_GT(target_clock(), permit());
}

TEST_F(RawTest, AWriteWhosePermitLapsedIsRepeatedAndThenRenewalsEnd) {
  const Op op = write(30s);
  node->receive(kFirst, wire::Written{id_of(op), permit_lapsed()});
  EXPECT_EQ(sent<wire::Write>().size(), 2U);
  node->receive(kFirst, wire::Written{id_of(op)});
  EXPECT_FALSE(outcome_of(op));
  pass(3s);
  EXPECT_TRUE(sent<wire::Permit>().empty());
  EXPECT_TRUE(node->is_idle());
}

// The target says that a write was inline if it needed to send no Release.
TEST_F(RawTest, ASmallWriteThatItsTargetAsksForIsCountedOnce) {
  const Op op = write(30s, 100);
  node->receive(kFirst, wire::Get{.request = 7, .push = id_of(op)});
  const wire::Grant grant = sent<wire::Grant>().at(0);
  if (!grant.is_final) node->receive(kFirst, wire::Release{7, true});
  node->receive(kFirst, wire::Written{.request = id_of(op), .was_inline = grant.is_final});
  EXPECT_FALSE(outcome_of(op));
  EXPECT_EQ(node->stats().bytes_sent.at("tcp"), 100U);
}

TEST_F(RawTest, ARevokeIsConfirmedOnlyWhenTheCopyHasStopped) {
  Inside writer = landing(region);
  node->receive(kSecond, wire::Revoke{7});
  EXPECT_TRUE(is_stopped());
  EXPECT_TRUE(sent<wire::Written>().empty());
  writer.reset();
  EXPECT_TRUE(is_error(sent<wire::Written>().at(0).why, Code::kCancelled));
}

// The writer reports the failure once the first of these permits has lapsed, whatever it has renewed since.
TEST_F(RawTest, ARenewalAfterARevokeGivesThatWriteNoMoreTime) {
  const Time first = Clock::now() + 1h;
  node->accept(kSecond, 5s, "writer:1");
  std::vector<Inside> writers;
  for (const wire::RequestId request : {7, 8}) {
    node->receive(kSecond, wire::Write{request, to_wire(first - 1s), {{region}}});
    writers.push_back(grant(kSecond, sent<wire::Get>().at(0).request));
  }
  node->turn([&](Engine& engine) {
    engine.received(kSecond, wire::Permit{to_wire(first)});
    engine.received(kSecond, wire::Revoke{7});
    engine.received(kSecond, wire::Permit{to_wire(first + 1s)});
  });
  EXPECT_EQ(node->fetches.at(0).transfer->gate().deadline(), first);
  EXPECT_EQ(node->fetches.at(1).transfer->gate().deadline(), first + 1s);
}

TEST_F(RawTest, AWithdrawalWaitsForTheCopyInItsRegion) {
  Inside writer = landing(region);
  const Op withdrawal = node->withdraw_region(region.offset);
  EXPECT_TRUE(is_stopped());
  EXPECT_FALSE(withdrawal.done());
  writer.reset();
  EXPECT_FALSE(outcome_of(withdrawal));
  EXPECT_TRUE(is_error(sent<wire::Written>().at(0).why, Code::kExpired));
}

TEST_F(RawTest, AWithdrawalThatCannotFenceSaysSo) {
  Inside writer = landing(region);
  EXPECT_TRUE(is_error(ends(node->withdraw_region(region.offset)), Code::kUnfenced));
  EXPECT_FALSE(node->state().items.all(Item::Kind::kExposed).empty());
  writer.reset();
  EXPECT_EQ(node->state().ops.size(), 0U);
  EXPECT_TRUE(node->is_idle());
}

TEST_F(RawTest, AWithdrawalWaitsForNoCopyElsewhere) {
  node->expose({region.end(), 8}, true);
  const Inside writer = landing(region);
  node->withdraw_region(region.offset);
  EXPECT_FALSE(outcome_of(node->withdraw_region(region.end())));
}

TEST_F(RawTest, AWithdrawalSparesWhatAnotherRegionStillCovers) {
  node->expose({region.offset, 0x100}, true);
  const Inside writer = landing({region.offset, 0x100});
  EXPECT_FALSE(outcome_of(node->withdraw_region(region.offset)));
  EXPECT_FALSE(is_stopped());
  node->receive(kSecond, wire::Read{8, {}, {{{region.offset, 0x101}}}});
  EXPECT_EQ(sent<wire::Deny>().size(), 1U);
}

TEST_F(RawTest, AReadLeavesNothingBehindHoweverItEnds) {
  node->accept(kFirst, 5s);
  for (const wire::RequestId request : {1, 2, 3}) node->receive(kFirst, wire::Read{request, {}, {{region}}});
  EXPECT_EQ(node->leases.size(), 3U);
  node->receive(kFirst, wire::Release{1, true});
  node->receive(kFirst, wire::Release{2, false});
  node->lose(kFirst, Error(Code::kPeerLost, "gone"));
  EXPECT_TRUE(node->leases.empty());
  EXPECT_TRUE(node->state().items.all(Item::Kind::kExposed).empty());
  EXPECT_TRUE(node->is_idle());
}

TEST_F(RawTest, PiecesFromTheWireAreChecked) {
  node->accept(kFirst, 5s, "writer:1");
  const std::vector<Range> bad{
      {region.offset - 1, 2}, {region.end() - 1, 2}, {region.offset, ~0ULL}, {~0ULL, 2}, {0, 1}};
  for (const Range piece : bad) {
    node->receive(kFirst, wire::Prepare{5, {region, piece}});
    for (const wire::Pieces& pieces : {wire::Pieces{{region, piece}}, {.list = 5, .indices = {0, 1}}}) {
      node->receive(kFirst, wire::Read{1, {}, pieces});
      EXPECT_TRUE(is_error(sent<wire::Deny>().at(0).why, Code::kInvalidArgument));
      node->receive(kFirst, wire::Write{.request = 1, .pieces = pieces});
      EXPECT_TRUE(is_error(sent<wire::Written>().at(0).why, Code::kInvalidArgument));
    }
  }
  for (const std::int64_t stride : {std::int64_t{-1}, static_cast<std::int64_t>(region.length)}) {
    const auto positions = std::make_shared<Positions>(std::vector<std::uint32_t>{0, 1});
    const wire::Pieces pages{.pages = Layout({{region.offset, 1, {{2, stride, positions}}}})};
    node->receive(kFirst, wire::Read{1, {}, pages});
    EXPECT_TRUE(is_error(sent<wire::Deny>().at(0).why, Code::kInvalidArgument));
    node->receive(kFirst, wire::Write{.request = 1, .pieces = pages});
    EXPECT_TRUE(is_error(sent<wire::Written>().at(0).why, Code::kInvalidArgument));
  }
  EXPECT_TRUE(node->leases.empty() && node->frames.empty());
}

TEST_F(RawTest, NotesThatNobodyTakesAreBounded) {
  node->accept(kFirst, 5s, "writer:1");
  const wire::Write note{.request = 1, .notes = {{"", std::string(regions::kMaxNoteBytes / 2, 'x')}}};
  for (int count = 0; count < 3; ++count) node->receive(kFirst, note);
  EXPECT_TRUE(is_error(sent<wire::Written>().at(2).why, Code::kUnavailable));
  node->receive(kFirst, wire::Read{2, {}, {{region}}, {{"name", "text"}}});
  EXPECT_TRUE(is_error(sent<wire::Deny>().at(0).why, Code::kUnavailable));
  EXPECT_EQ(node->turn([](Engine& engine) { return regions::take_notes(engine.state()); }).size(), 2U);
  node->receive(kFirst, note);
  EXPECT_FALSE(sent<wire::Written>().at(0).why);
}

}  // namespace
}  // namespace towline::protocol
