#include "protocol/dispatch.h"

#include "base/options.h"
#include "base/overloaded.h"
#include "protocol/absences.h"
#include "protocol/cancels.h"
#include "protocol/deliveries.h"
#include "protocol/direct_reads.h"
#include "protocol/follows.h"
#include "protocol/offers.h"
#include "protocol/prepared.h"
#include "protocol/pulls.h"
#include "protocol/pushes.h"
#include "protocol/regions.h"
#include "protocol/relays.h"
#include "protocol/sessions.h"
#include "protocol/streams.h"
#include "protocol/watches.h"
#include "protocol/writes.h"

namespace towline::protocol {
namespace {

Session& introduced(Session& session) {
  if (session.address.empty() || session.dialled != nullptr)
    malformed("a push came before its sender's introduction");
  return session;
}

void on_roster(State& state, const Session& session, wire::Roster& roster) {
  check_roster(roster.ranks);
  if (session.dialled == nullptr) return;
  session.dialled->ranks = std::move(roster.ranks);
  session.dialled->ranks_later = false;
  sessions::on_contact(state, *session.dialled);
}

void on_cancel(Engine& engine, SessionId session, const wire::Cancel& request) {
  const std::size_t longest = std::max(request.key.size(), request.group.size());
  if (longest == 0 || longest > wire::kMaxKeyBytes) malformed("a cancel is malformed");
  const auto unless_empty = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(text);
  };
  const Filter filter{unless_empty(request.key), unless_empty(request.group)};
  State& state = engine.state();
  const std::vector<OpId> ops = state.ops.find(filter);
  const std::size_t count =
      ops.size() +
      engine.cancel(filter, ops, make_error(Code::kCancelled, Reason::kByPeer, "cancelled by another node"));
  state.later([&state, session, ack = wire::Ack{request.request, count}] { state.send(session, ack); });
}

void on_ack(State& state, SessionId session, const wire::Ack& ack) {
  Operation* op = state.ops.find(ack.request);
  if (op != nullptr && op->role == Role::kCancel) cancels::on_ack(state, *op, session, ack.count);
  if (op != nullptr && op->role == Role::kWatch) watches::on_ack(state, *op, session);
}

}  // namespace

void dispatch(Engine& engine, Session& session, wire::Message& message) {
  State& state = engine.state();
  const Overloaded handlers{
      [&](wire::Heartbeat& beat) { session.clock.learn(beat.clock, state.now); },
      [&](wire::Goodbye& goodbye) { sessions::close(state, session.id, goodbye.error(), false); },
      [&](wire::Roster& roster) { on_roster(state, session, roster); },
      [&](wire::Get& get) { offers::on_get(state, session, get); },
      [&](wire::Release& release) { offers::on_release(state, session, release); },
      [&](wire::Grant& grant) { pulls::on_grant(state, session, grant); },
      [&](wire::Ready& ready) { pulls::on_ready(state, session, ready); },
      [&](wire::Deny& deny) { pulls::on_deny(state, session, deny); },
      [&](wire::Absence& word) { absences::on_word(state, session, word); },
      [&](wire::Announce& announce) { deliveries::on_announce(state, introduced(session), announce); },
      [&](wire::Commit& commit) { deliveries::on_commit(state, session, commit); },
      [&](wire::Settle& settle) { deliveries::on_settle(state, session, settle); },
      [&](wire::Progress& progress) { pushes::on_progress(state, session, progress); },
      [&](wire::Cancel& request) { on_cancel(engine, session.id, request); },
      [&](wire::Subscribe& subscribe) { watches::on_subscribe(state, session, subscribe); },
      [&](wire::Ack& ack) { on_ack(state, session.id, ack); },
      [&](wire::Notice& notice) { watches::on_notice(state, session, notice); },
      [&](wire::Prepare& prepare) { prepared::on_prepare(session, prepare); },
      [&](wire::Read& read) { regions::on_read(state, session, read); },
      [&](wire::RegionLease& lease) { direct_reads::on_lease(session, lease); },
      [&](wire::BytesRead& read) { sessions::count_sent(state, session.id, read.bytes); },
      [&](wire::Write& write) { regions::on_write(state, introduced(session), write); },
      [&](wire::Permit& permit) { regions::on_permit(state, introduced(session), permit.until); },
      [&](wire::Revoke& revoke) { regions::on_revoke(state, session, revoke); },
      [&](wire::Written& written) { writes::on_written(state, session, written); },
      [&](wire::Relaying& word) { relays::on_relaying(state, session, word); },
      [&](wire::Chunks& batch) { follows::on_chunks(state, session, batch); },
      [&](wire::Next& next) { streams::on_next(state, session, next); },
      [](auto&) { malformed("a message came out of turn"); },
  };
  std::visit(handlers, message);
}

}  // namespace towline::protocol
