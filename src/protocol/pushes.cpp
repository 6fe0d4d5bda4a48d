#include "protocol/pushes.h"

#include <algorithm>
#include <limits>

#include "base/safeguard.h"

namespace towline::protocol {

void Pushes::push(OpId op, Offers::Offer offer, Request request) {
  const Duration allowed = request.timeout == Duration::zero() ? max_lease_ : request.timeout;
  const Time deadline = context_.now + std::min(allowed, kLongestPush);
  Fanout fanout(op, request.addresses, peers_);
  pushes_.emplace(op, Push{offer.tag, std::move(request), std::move(fanout), deadline});
  timers_.set(op, deadline);
  offer.is_push = true;
  offer.readers = std::numeric_limits<std::uint64_t>::max();
  offers_.put(op, std::move(offer));
  advance(op);
}

void Pushes::fail(OpId op, const Error& why, const std::string& culprit) {
  Push& push = pushes_.at(op);
  const Error blamed = culprit.empty() ? why : make_error(why.code(), "to ", culprit, ": ", why.what());
  const Error released = make_error(Code::kCancelled, "released, as the push failed (", blamed.what(), ")");
  std::vector<std::string> addresses = push.fanout.missing();
  for (const Rank& rank : push.ranks) addresses.push_back(rank.where.address);
  std::vector<RankResult> results;
  results.reserve(addresses.size());
  for (const std::string& address : addresses) {
    results.push_back({address, culprit.empty() || address == culprit ? why : released});
  }
  settle(push, wire::Verdict::kFailed, blamed.what());
  conclude(op, std::move(results), blamed);
}

void Pushes::on_unreachable(OpId op, const std::string& address, const Error& why, bool lasting) {
  if (pushes_.at(op).phase != Phase::kConnecting) return;
  if (lasting || !pushes_.at(op).waits()) {
    fail(op, Error(lasting ? why.code() : Code::kTimeout, why.what()), address);
  }
}

// A rank that dies with the item is still a failure: its fellows could not use the item without it.
void Pushes::on_lost(OpId op, const std::string& address, const Error& why) { fail(op, why, address); }

void Pushes::on_progress(SessionId session, const wire::Progress& progress) {
  const auto found = announced_.find(progress.request);
  if (found == announced_.end()) return;  // It crossed the settlement.
  const OpId op = found->second;
  Rank& rank = *std::ranges::find(pushes_.at(op).ranks, progress.request, &Rank::request);
  if (rank.where.session != session) return;
  const Error error(progress.code, printable(progress.reason));
  if (progress.step == wire::Step::kFailed ||
      (progress.step == wire::Step::kWaiting && !pushes_.at(op).waits())) {
    return fail(op, error, std::string(rank.where.address));
  }
  rank.step = progress.step;
  rank.shortage = progress.step == wire::Step::kWaiting ? error.what() : "";
  advance(op);
}

void Pushes::tick() {
  while (const auto op = timers_.pop(context_.now)) time_out(*op);
}

void Pushes::advance(OpId op) {
  Push& push = pushes_.at(op);
  if (push.phase == Phase::kConnecting) {
    for (Fanout::Rank& reached : push.fanout.advance()) push.ranks.push_back({std::move(reached)});
    if (!push.fanout.missing().empty()) return;
    if (!TOWLINE_WITHOUT(one_order_of_ranks))
      std::ranges::sort(push.ranks, {}, [](const Rank& rank) { return rank.where.incarnation; });
    push.phase = push.ranks.size() == 1 ? Phase::kCommitted : Phase::kAllAtOnce;
    for (Rank& rank : push.ranks) announce(op, push, rank);
  }
  if (push.phase != Phase::kCommitted) gather_room(op, push);
  if (!std::ranges::all_of(push.ranks, &Rank::is_ready)) return;
  std::vector<RankResult> results;
  results.reserve(push.ranks.size());
  for (const Rank& rank : push.ranks) {
    results.push_back({rank.where.address, std::nullopt, rank.step == wire::Step::kCopied});
  }
  settle(push, wire::Verdict::kDelivered, "");
  conclude(op, std::move(results), std::nullopt);
}

void Pushes::gather_room(OpId op, Push& push) {
  const bool refused =
      std::ranges::any_of(push.ranks, [](const Rank& rank) { return rank.step == wire::Step::kWaiting; });
  if (push.phase == Phase::kAllAtOnce && refused) {
    settle(push, wire::Verdict::kRetrying, "");
    push.phase = Phase::kOneByOne;
  }
  const auto next = std::ranges::find_if_not(push.ranks, &Rank::has_room);
  if (next == push.ranks.end()) {
    push.phase = Phase::kCommitted;
    for (const Rank& rank : push.ranks) context_.send(rank.where.session, wire::Commit{rank.request});
  } else if (next->request == 0) {
    announce(op, push, *next);
  }
}

void Pushes::announce(OpId op, const Push& push, Rank& rank) {
  rank.request = context_.new_id();
  announced_.emplace(rank.request, op);
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(std::max(push.deadline - context_.now, Duration::zero()));
  context_.send(rank.where.session,
                wire::Announce{rank.request, op, push.tag.key, push.tag.group, push.request.content,
                               *push.request.manifest, static_cast<std::uint32_t>(left.count()),
                               push.phase == Phase::kCommitted});
}

void Pushes::settle(Push& push, wire::Verdict verdict, const std::string& reason) {
  for (Rank& rank : push.ranks) {
    if (rank.request == 0) continue;
    context_.send(rank.where.session, wire::Settle{rank.request, verdict, reason});
    announced_.erase(std::exchange(rank.request, 0));
    rank.step.reset();
  }
}

void Pushes::conclude(OpId op, std::vector<RankResult> results, const Outcome& outcome) {
  std::ranges::sort(results, {}, &RankResult::address);
  context_.emit(Results{op, std::move(results)});
  pushes_.at(op).fanout.release();
  pushes_.erase(op);
  timers_.clear(op);
  offers_.withdraw(op, outcome);
}

void Pushes::time_out(OpId op) {
  const Push& push = pushes_.at(op);
  if (const auto missing = push.fanout.missing(); !missing.empty()) {
    return fail(op, make_error(Code::kTimeout, "timed out: ", peers_.at(missing.front()).problem),
                missing.front());
  }
  const Rank late = *std::ranges::find_if_not(
      push.ranks, push.phase == Phase::kCommitted ? &Rank::is_ready : &Rank::has_room);
  fail(op,
       late.shortage.empty() ? Error(Code::kTimeout, "timed out: the rank did not finish")
                             : Error(Code::kPoolFull, late.shortage),
       late.where.address);
}

}  // namespace towline::protocol
