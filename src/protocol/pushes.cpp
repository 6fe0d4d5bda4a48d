#include "protocol/pushes.h"

#include "base/safeguard.h"
#include "protocol/absences.h"
#include "protocol/errors.h"
#include "protocol/fanout.h"
#include "protocol/offers.h"
#include "protocol/relay_plan.h"

namespace towline::protocol::pushes {
namespace {

// Starting a hop takes a few round trips, in which a link would carry about so many inline payloads.
constexpr std::uint64_t kSmallItemsInAHop = 4;

enum class Phase : std::uint8_t { kConnecting, kAllAtOnce, kOneByOne, kCommitted };

struct Rank {
  Fanout::Rank where;
  /// Zero while nothing is announced there.
  wire::RequestId request = 0;
  std::optional<wire::Step> step{};
  /// Why it last had no room.
  Outcome shortage{};
  /// Its name for the announcement, the rank that it is to read from, and how many are to read from it.
  std::uint64_t relay = 0;
  std::optional<std::size_t> upstream{};
  std::uint32_t readers = 0;

  bool has_room() const { return step >= wire::Step::kReserved; }
  bool is_ready() const { return step >= wire::Step::kCopied; }
};

struct Push final : Operation::Details {
  std::vector<std::string> addresses;
  Fanout fanout;
  Time deadline{};
  Phase phase = Phase::kConnecting;
  std::vector<Rank> ranks;
};

Push& push_of(const Operation& op) { return static_cast<Push&>(*op.details); }

void announce(State& state, const Operation& op, Rank& rank) {
  const Push& push = push_of(op);
  rank.request = ++state.last_announcement;
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(std::max(push.deadline - state.now, Duration::zero()));
  if (state.open_session(rank.where.session) != nullptr) state.outbox->introduce(rank.where.session);
  state.try_send(rank.where.session,
                 wire::Announce{rank.request, op.id, op.tag.key, op.tag.group, op.content, op.item->manifest,
                                static_cast<std::uint32_t>(left.count()), push.phase == Phase::kCommitted});
}

void settle(State& state, Push& push, wire::Verdict verdict, const std::string& reason) {
  for (Rank& rank : push.ranks) {
    if (rank.request != 0)
      state.send(rank.where.session, wire::Settle{std::exchange(rank.request, 0), verdict, reason});
    rank.step.reset();
  }
}

void conclude(State& state, Operation& op, const Outcome& outcome) {
  Push& push = push_of(op);
  std::ranges::sort(op.ranks, {}, &RankResult::address);
  settle(state, push, outcome ? wire::Verdict::kFailed : wire::Verdict::kDelivered,
         outcome ? outcome->what() : "");
  push.fanout.release();
  if (outcome) absences::remember(state, op, outcome);
  offers::withdraw(state, op, outcome);
}

// A rank on the sender's own host has nothing to gain, and a checksum has to come from the sender.
void plan(State& state, const Operation& op) {
  std::vector<Rank>& ranks = push_of(op).ranks;
  const std::uint64_t bytes = op.item->layout.size();
  if (bytes <= state.small_bytes || state.verifies) return;
  std::vector<std::uint64_t> hosts;
  for (const Rank& rank : ranks) {
    const bool is_remote = state.open_session(rank.where.session) != nullptr &&
                           state.outbox->transport(rank.where.session) != Transport::kShm;
    hosts.push_back(is_remote && rank.relay != 0 && !rank.is_ready() ? rank.where.host : 0);
  }
  const auto upstreams =
      plan_relays(hosts, bytes, kSmallItemsInAHop * state.small_bytes, state.ops.count(Role::kPush));
  for (std::size_t index = 0; index < ranks.size(); ++index) {
    if (const auto upstream = ranks[index].upstream = upstreams[index]) ++ranks[*upstream].readers;
  }
}

void commit(State& state, const Push& push, const Rank& rank) {
  wire::Commit message{rank.request, {}, rank.readers};
  if (rank.upstream) {
    const Rank& from = push.ranks[*rank.upstream];
    message.upstream = {from.where.address, from.where.incarnation, from.relay,
                        from.where.host == rank.where.host};
  }
  state.send(rank.where.session, std::move(message));
}

// Its upstream need not wait for it.
void excuse(State& state, Push& push, Rank& rank) {
  const std::optional<std::size_t> upstream = std::exchange(rank.upstream, std::nullopt);
  if (!upstream) return;
  --push.ranks[*upstream].readers;
  commit(state, push, push.ranks[*upstream]);
}

void gather_room(State& state, const Operation& op) {
  Push& push = push_of(op);
  const auto is_waiting = [](const Rank& rank) { return rank.step == wire::Step::kWaiting; };
  if (push.phase == Phase::kAllAtOnce && std::ranges::any_of(push.ranks, is_waiting)) {
    settle(state, push, wire::Verdict::kRetrying, "");
    push.phase = Phase::kOneByOne;
  }
  const auto next = std::ranges::find_if_not(push.ranks, &Rank::has_room);
  if (next == push.ranks.end()) {
    push.phase = Phase::kCommitted;
    plan(state, op);
    for (const Rank& rank : push.ranks) commit(state, push, rank);
  } else if (next->request == 0) {
    announce(state, op, *next);
  }
}

void ask_ranks(State& state, const Operation& op) {
  Push& push = push_of(op);
  if (push.phase == Phase::kConnecting) {
    for (Fanout::Rank& reached : push.fanout.advance(state)) push.ranks.push_back({std::move(reached)});
    if (!push.fanout.missing().empty()) return;
    if (!TOWLINE_WITHOUT(one_order_of_ranks))
      std::ranges::sort(push.ranks, {}, [](const Rank& rank) { return rank.where.incarnation; });
    push.phase = push.ranks.size() == 1 ? Phase::kCommitted : Phase::kAllAtOnce;
    for (Rank& rank : push.ranks) announce(state, op, rank);
  }
  if (push.phase != Phase::kCommitted) gather_room(state, op);
}

}  // namespace

std::unique_ptr<Operation::Details> details(std::vector<std::string> addresses) {
  auto push = std::make_unique<Push>();
  push->addresses = std::move(addresses);
  return push;
}

// Its copy into the pool may have used up its time, and then it still gets to ask.
void start(State& state, Operation& op) {
  Push& push = push_of(op);
  push.deadline = std::clamp(op.waits() ? op.deadline() : state.now + state.max_lease, state.now,
                             state.now + kLongestPush);
  offers::open(state, op, Role::kPush);
  absences::remember(state, op, std::nullopt);
  state.timers.set(op, push.deadline);
  push.fanout.start(state, op.id, push.addresses);
  advance(state, op);
}

void advance(State& state, Operation& op) {
  if (const Outcome problem = attempt([&] { ask_ranks(state, op); })) return fail(state, op, *problem);
  const Push& push = push_of(op);
  if (push.phase != Phase::kCommitted || !std::ranges::all_of(push.ranks, &Rank::is_ready)) return;
  for (const Rank& rank : push.ranks)
    op.ranks.push_back({rank.where.address, std::nullopt, rank.step == wire::Step::kCopied});
  conclude(state, op, std::nullopt);
}

void on_unreachable(State& state, Operation& op, const std::string& address, const Error& why,
                    bool is_lasting) {
  if (push_of(op).phase == Phase::kConnecting && (is_lasting || !op.waits())) {
    fail(state, op, make_error(is_lasting ? why.code() : Code::kTimeout, why), address);
  }
}

// One that names no announcement has crossed the settlement.
void on_progress(State& state, const Session& session, const wire::Progress& progress) {
  const bool is_bad_news = progress.step == wire::Step::kFailed || progress.step == wire::Step::kWaiting;
  if (is_bad_news && !progress.why) malformed("a refusal of a push gives no cause");
  Operation* op = state.ops.find_live(progress.push, Role::kPush);
  if (op == nullptr || progress.request == 0) return;
  std::vector<Rank>& ranks = push_of(*op).ranks;
  const auto rank = std::ranges::find(ranks, progress.request, &Rank::request);
  if (rank == ranks.end() || rank->where.session != session.id) return;
  if (progress.why && (progress.step == wire::Step::kFailed || (is_bad_news && !op->waits()))) {
    return fail(state, *op, *progress.why, session.address);
  }
  if (progress.bypasses || progress.step == wire::Step::kShared) excuse(state, push_of(*op), *rank);
  if (progress.bypasses) return;
  if (push_of(*op).phase != Phase::kCommitted) rank->relay = progress.relay;
  rank->step = progress.step;
  if (progress.step == wire::Step::kWaiting) op->enter(Activity::kWaitForRoom, state.now);
  rank->shortage = is_bad_news ? progress.why : std::nullopt;
  advance(state, *op);
}

void on_deadline(State& state, Operation& op) {
  const Push& push = push_of(op);
  if (const auto missing = push.fanout.missing(); !missing.empty()) {
    return fail(state, op, make_error(Code::kTimeout, "timed out: ", missing.front()->why_absent()),
                missing.front()->address);
  }
  const Rank late = *std::ranges::find_if_not(
      push.ranks, push.phase == Phase::kCommitted ? &Rank::is_ready : &Rank::has_room);
  fail(state, op,
       late.shortage.value_or(
           make_error(Code::kTimeout, Reason::kCopyUnfinished, "timed out: the rank did not finish")),
       late.where.address);
}

void fail(State& state, Operation& op, const Error& why, const std::string& culprit) {
  const Error blamed = culprit.empty() ? why : of_peer("to", culprit, why);
  const Error released = make_error(Code::kCancelled, "released, as the push failed (", blamed, ")");
  const auto add_result = [&](const std::string& address) {
    op.ranks.push_back({address, culprit.empty() || address == culprit ? of_peer(address, why) : released});
  };
  for (const Peer* peer : push_of(op).fanout.missing()) add_result(peer->address);
  for (const Rank& rank : push_of(op).ranks) add_result(rank.where.address);
  conclude(state, op, blamed);
}

}  // namespace towline::protocol::pushes
