#include "protocol/pulls.h"

#include "base/safeguard.h"
#include "memory/checksum.h"
#include "memory/copy.h"
#include "protocol/absences.h"
#include "protocol/errors.h"
#include "protocol/follows.h"
#include "protocol/offers.h"
#include "protocol/prepared.h"
#include "protocol/pushes.h"
#include "protocol/regions.h"
#include "protocol/relays.h"
#include "protocol/returns.h"
#include "protocol/sessions.h"

namespace towline::protocol::pulls {
namespace {

// A timeout of zero means not to wait for room. It cannot mean not to wait for a GPU.
constexpr Duration kGpuPatience = std::chrono::seconds(30);

// A grant or a denial for an operation that is gone has crossed that one's release.
Operation* reading(State& state, const Session& session, wire::RequestId request) {
  Operation* op = state.ops.find_live(request, Role::kPull);
  return op != nullptr && op->session == session.id ? op : nullptr;
}

template <class Step>
void or_fail(State& state, Operation& op, const Step& step) {
  if (const Outcome problem = attempt(step)) fail(state, op, *problem);
}

void offer_copy(State& state, Operation& op) {
  if (state.is_closing && op.verb == Verb::kPut) return state.finish(op, node_is_closed());
  state.items.let_go(*std::exchange(op.source, nullptr));
  op.item->checksum = op.pull.checksum;
  op.offer.is_staged = true;
  state.emit(Action::Kind::kStaged, op.id);
  op.verb == Verb::kPut ? offers::put(state, op) : pushes::start(state, op);
}

// The release goes first, so that the source hears of it even if the caller exits on seeing the status.
void end(State& state, Operation& op, const Outcome& outcome) {
  const bool has_read = op.verb != Verb::kCompare && op.verb != Verb::kSample;
  if (op.session != 0 && !op.pull.is_released) {
    state.send(op.session, wire::Release{op.id, has_read && !outcome, has_read && is_corrupt(outcome)});
  }
  if (op.pull.relay != 0 && relays::holds_back(state, op, outcome)) return;
  const bool was_withdrawn =
      op.verb == Verb::kNext && op.session != 0 && outcome && outcome->code() == Code::kExpired;
  if (was_withdrawn && !op.is_ending()) return follows::await_cause(state, op, *outcome);
  if (op.verb == Verb::kLand) regions::on_landed(state, op, outcome);
  if (!outcome && (op.verb == Verb::kPut || op.verb == Verb::kPush)) return offer_copy(state, op);
  if (!outcome && !op.content.empty() && (op.verb == Verb::kKeep || op.verb == Verb::kGet)) {
    op.item->checksum = op.pull.checksum;
    state.items.keep(*op.item, op.content);
  }
  state.finish(op, outcome);
}

wire::Want want_of(const Operation& op) {
  if (op.verb == Verb::kDescribe) return wire::Want::kManifest;
  return op.verb == Verb::kNext ? wire::Want::kChunk : wire::Want::kItem;
}

std::uint32_t patience_ms(const State& state, const Operation& op) {
  const auto left = std::chrono::floor<std::chrono::milliseconds>(op.timeout - (state.now - op.began));
  return static_cast<std::uint32_t>(std::clamp<std::int64_t>(left.count(), 0, UINT32_MAX));
}

void ask(State& state, Operation& op, Session& session) {
  op.stage = Stage::kAsking;
  op.session = session.id;
  wire::Abilities abilities = session.abilities;
  abilities.verify = state.verifies || op.verb == Verb::kCompare;
  // A live source may hold its grant back for a checksum, or for its GPU.
  if (op.verb == Verb::kGet && !op.waits()) state.timers.set(op, state.now + state.max_lease);
  or_fail(state, op, [&] {
    if (const Outcome problem = sessions::check_incarnation(op, session)) throw Error(*problem);
    if (op.verb == Verb::kRead) {
      return state.try_send(session.id, wire::Read{op.id, abilities, prepared::pieces_for(state, session, op),
                                                   op.remote.notes});
    }
    state.try_send(session.id, wire::Get{op.id, op.tag.key, op.pull.push == 0 && op.waits(), abilities,
                                         op.pull.choice.select, op.pull.push, op.pull.choice.only,
                                         want_of(op), op.number, patience_ms(state, op)});
  });
}

void have_moved(State& state, Operation& op, Action::Kind action) {
  state.emit(action, op.id);
  op.pull.is_moving = true;
}

void sum(State& state, Operation& op) {
  if (!state.is_small(op.pull.destination)) return have_moved(state, op, Action::Kind::kStartSum);
  std::uint64_t checksum = 0;
  const Outcome problem = attempt([&] { checksum = Checksum::of(op.pull.destination); });
  on_summed(state, op, problem, checksum);
}

// These two return false if the copy is left to the executor.
bool copy_payload(State& state, const Operation& op, std::string_view payload) {
  const Layout& destination = op.pull.destination;
  const bool fits = payload.size() == destination.size() || TOWLINE_WITHOUT(inline_size_check);
  if (!fits || payload.size() > wire::kMaxInlineBytes) malformed("the peer sent a payload of the wrong size");
  if (destination.device() != kHost) return false;
  const Time until = op.verb == Verb::kLand && !TOWLINE_WITHOUT(permit_check)
                         ? state.peers.session(op.session)->permitted_until
                         : kNever;
  const Range all{0, std::min(payload.size(), destination.size())};
  scatter(payload.data(), destination, all, until);  // NOLINT(bugprone-suspicious-stringview-data-usage)
  return true;
}

bool copy_source(const State& state, Operation& op) {
  const Layout& source = op.source->layout;
  if (!state.is_small(source) || !state.is_small(op.pull.destination)) return false;
  copy(source, op.pull.destination, {0, source.size()});
  return true;
}

// `grant` is null if the source is an item of this node. Returns false if the bytes have yet to land.
bool start_copy(State& state, Operation& op, const wire::Grant* grant) {
  op.stage = Stage::kCopying;
  if (op.trace) op.trace->on_room(state.turn_began);
  op.enter(op.awaits_streams ? Activity::kWaitForGpu : Activity::kCopy, state.now);
  if (op.awaits_streams) return false;
  op.pull.destination = layout_for(state, *op.item, op.pull.manifest);
  if (op.pull.destination.size() == 0 || op.verb == Verb::kEmpty) return true;
  if (grant == nullptr
          ? copy_source(state, op)
          : grant->route == wire::Route::kInline && copy_payload(state, op, grant->payload.bytes))
    return true;
  have_moved(state, op, Action::Kind::kStartCopy);
  return false;
}

// A grant's payload lies in the frame that brought it, and so is copied if it has to wait.
void copy_or_keep(State& state, Operation& op, wire::Grant& grant) {
  bool has_landed = false;
  or_fail(state, op, [&] {
    op.stage = Stage::kAwaitingRoom;
    op.enter(Activity::kWaitForRoom, state.now);
    has_landed = !op.item->awaits_room() && start_copy(state, op, &grant);
    if (has_landed) return;
    op.pull.payload = grant.payload.bytes;
    op.pull.grant = std::make_unique<wire::Grant>(std::move(grant));
    op.pull.grant->payload.bytes = op.pull.payload;
  });
  if (has_landed) return on_copied(state, op, std::nullopt);
  if (op.stage == Stage::kAwaitingRoom && !op.waits()) state.timers.set(op, state.now);
}

void accept(State& state, Operation& op, const wire::Grant& grant) {
  if (state.verifies && grant.checksum == 0) throw lacks_checksum();
  if (op.verb == Verb::kRead || op.verb == Verb::kLand || op.verb == Verb::kCompare ||
      op.verb == Verb::kSample)
    return;
  if (!grant.manifest) malformed("a grant names no tensors");
  const Manifest& manifest = *(op.pull.manifest = grant.manifest);
  if (op.item == nullptr || manifest.tensors != op.item->manifest->tensors || !manifest.ties.empty())
    manifest.check();
  op.result.metadata = manifest.metadata;
  if (op.item != nullptr) return;
  op.item =
      &state.items.reserve(grant.manifest, {Use::kReceived, manifest.placed_bytes(), op.tag.key}, op.id);
}

void describe(State& state, Operation& op, const wire::Grant& grant) {
  if (!grant.manifest) malformed("a grant names no tensors");
  grant.manifest->check();
  op.result.metadata = grant.manifest->metadata;
  for (const TensorSpec& spec : grant.manifest->tensors)
    op.result.tensors.push_back({.dtype = spec.dtype, .shape = spec.shape, .name = spec.name});
  state.finish(op, std::nullopt);
}

void compare(State& state, Operation& op) {
  op.stage = Stage::kCopying;
  if (op.pull.earlier_checksum != 0) return on_summed(state, op, std::nullopt, op.pull.earlier_checksum);
  op.pull.destination = op.item->layout;
  sum(state, op);
}

Error timeout_of(const State& state, const Operation& op) {
  const auto after = [&](const auto&... cause) { return timed_out(op, cause...); };
  const char* or_summing = state.verifies ? ", or is still computing its checksum" : "";
  if (op.stage == Stage::kConnecting) return after(op.use.peer->why_absent());
  if (op.is_staging()) return after(Reason::kCopyUnfinished, "the copy into the pool did not finish");
  if (op.stage != Stage::kAsking) return after(Reason::kCopyUnfinished, "the copy did not finish");
  if (op.verb != Verb::kGet && op.verb != Verb::kDescribe)
    return after(Reason::kNoAnswer, "the peer does not answer", or_summing);
  return after(absences::explain(state, op, op.pull.why_absent));
}

// Only a GPU can hang, so a copy between the host's memories gets all the time that it needs.
void allow_staging(State& state, Operation& op) {
  const bool has_gpu =
      op.item->layout.device() != kHost || (op.source != nullptr && op.source->layout.device() != kHost);
  state.timers.set(
      op, has_gpu ? state.now + std::max(op.waits() ? op.timeout : kGpuPatience, kFenceTimeout) : kNever);
}

}  // namespace

void start(State& state, Operation& op) {
  state.ops.set_role(op, Role::kPull);
  state.timers.set(op, op.waits() ? op.deadline() : state.now + state.peer_timeout);
  const Peer& peer = state.peers.use(op.use, op.address, op.id, state.now, op.verb == Verb::kGet);
  if (peer.session != nullptr && !returns::serve(state, op)) return ask(state, op, *peer.session);
  if (peer.session == nullptr && !peer.is_dialing && peer.problem) on_unreachable(state, op);
}

void fetch(State& state, Operation& op, SessionId session, Time deadline) {
  state.ops.set_role(op, Role::kPull);
  state.timers.set(op, deadline);
  ask(state, op, *state.peers.session(session));
}

void hand(State& state, Operation& op, Item& item, std::string metadata, Time deadline) {
  if (op.session != 0) state.send(std::exchange(op.session, 0), wire::Release{op.id});
  op.use.link.unlink();
  state.ops.set_role(op, Role::kPull);
  op.pull.manifest = item.manifest;
  op.result.metadata = std::move(metadata);
  if (op.item == nullptr) {
    op.item = &state.items.hold(item);
    return state.finish(op, std::nullopt);
  }
  op.source = &state.items.hold(item);
  op.pull.checksum = item.checksum;
  op.stage = op.item->awaits_room() ? Stage::kAwaitingRoom : Stage::kCopying;
  state.timers.set(op, std::min(deadline, state.now + state.max_lease));
  proceed(state, op);
}

void land(State& state, Operation& op, Session& session, std::string_view payload) {
  state.ops.set_role(op, Role::kPull);
  op.session = session.id;
  op.pull.is_released = true;
  op.pull.transport = state.outbox->transport(session.id);
  wire::Grant grant{.request = op.id, .route = wire::Route::kInline, .payload = {payload}};
  copy_or_keep(state, op, grant);
  if (!op.is_ending()) state.timers.set(op, state.now + state.max_lease);
}

// The streams come first, so that a put which is given the room of the offer that it replaces cannot fail.
void stage(State& state, Operation& op) {
  state.ops.set_role(op, Role::kStaging);
  op.stage = Stage::kAwaitingRoom;
  op.enter(op.awaits_streams ? Activity::kWaitForGpu : Activity::kWaitForRoom, state.now);
  if (op.awaits_streams) return;
  const bool is_offer = op.sends();
  or_fail(state, op, [&] {
    op.item = &state.items.reserve(op.pull.manifest,
                                   {is_offer ? Use::kOffer : Use::kTensor, op.pull.manifest->placed_bytes(),
                                    op.tag.key, op.verb == Verb::kPut},
                                   op.id);
    state.timers.set(op, op.deadline());
  });
  op.pull.wants_sum = state.verifies && is_offer;
  proceed(state, op);
}

Layout layout_for(const State& state, const Item& item, const std::shared_ptr<const Manifest>& manifest) {
  if (item.kind == Item::Kind::kExposed || manifest == item.manifest) return item.layout;
  if (item.kind == Item::Kind::kTensors && !item.manifest->ties.empty()) manifest->check_fit(*item.manifest);
  if (manifest->tensors == item.manifest->tensors) return item.layout;
  const std::vector<Tensor> tensors = state.items.tensors_of(item);
  std::vector<Tensor> ordered;
  for (const std::size_t index : manifest->match(*item.manifest)) ordered.push_back(tensors[index]);
  return state.items.pool()->locate(Layout::of(ordered));
}

void on_connected(State& state, Operation& op) {
  if (op.stage == Stage::kConnecting && op.use.peer->session != nullptr)
    ask(state, op, *op.use.peer->session);
}

void on_unreachable(State& state, Operation& op) {
  const Peer& peer = *op.use.peer;
  if (peer.session != nullptr) return;
  // A node that refuses this one is there, and may be the successor of the one that a returned item came
  // from.
  if (peer.is_lasting || op.verb == Verb::kRead || op.verb == Verb::kHop)
    return fail(state, op, peer.why_absent());
  if (!returns::serve(state, op) && !op.waits()) fail(state, op, timeout_of(state, op));
}

void on_grant(State& state, Session& session, wire::Grant& grant) {
  Operation* op = reading(state, session, grant.request);
  if (op == nullptr || op->stage != Stage::kAsking) return;
  if (op->verb == Verb::kDescribe) return or_fail(state, *op, [&] { describe(state, *op, grant); });
  op->pull.checksum = grant.checksum;
  op->pull.is_released = grant.is_final;
  op->pull.is_for_anybody = grant.is_for_anybody;
  op->pull.incarnation = session.incarnation;
  op->pull.transport = state.outbox->transport(session.id);
  or_fail(state, *op, [&] { accept(state, *op, grant); });
  if (op->is_ending()) return;
  op->verb == Verb::kCompare ? compare(state, *op) : copy_or_keep(state, *op, grant);
}

void on_ready(State& state, const Session& session, const wire::Ready& ready) {
  Operation* op = reading(state, session, ready.request);
  if (op == nullptr || !op->pull.grant || ready.unwritten >= op->pull.grant->unwritten) return;
  op->pull.grant->unwritten = ready.unwritten;
  if (op->pull.is_moving) state.emit(Action::Kind::kResumeCopy, op->id);
}

void on_deny(State& state, const Session& session, const wire::Deny& deny) {
  if (!deny.why) malformed("a denial gives no cause");
  Operation* op = state.ops.find(deny.request);
  if (op == nullptr || op->session != session.id || op->is_ending()) return;
  const bool lacks_key = deny.why->code() == Code::kNotFound && op->pull.push == 0;
  const Error why = make_error(deny.why->code(), AtPeer{session.address},
                               lacks_key ? absences::explain(state, *op, deny.why) : *deny.why);
  if (op->role == Role::kFollow) follows::on_lost(state, *op, why);
  if (op->role == Role::kPull && !op->pull.has_landed) fail(state, *op, why);
}

void proceed(State& state, Operation& op) {
  if (op.is_ending() || op.stage < Stage::kAwaitingRoom || op.pull.is_moving) return;
  if (op.item == nullptr) return stage(state, op);
  if (op.item->awaits_room()) return;
  if (op.is_staging()) allow_staging(state, op);
  if ((op.verb == Verb::kGet || op.verb == Verb::kNext) && op.stage == Stage::kAwaitingRoom && !op.waits())
    state.timers.set(op, state.now + state.max_lease);
  bool has_landed = false;
  or_fail(state, op, [&] { has_landed = start_copy(state, op, op.pull.grant.get()); });
  if (has_landed) on_copied(state, op, std::nullopt);
}

// The executor sums a source while it copies it into the pool, so that needs no second pass.
void on_copied(State& state, Operation& op, const Outcome& outcome) {
  op.pull.is_moving = false;
  if (op.is_ending()) return end(state, op, op.outcome);
  const bool needs_sum = op.is_staging() ? op.pull.wants_sum && op.pull.checksum == 0
                                         : op.pull.wants_sum || op.pull.checksum != 0;
  !outcome&& needs_sum ? sum(state, op) : end(state, op, outcome);
}

void on_summed(State& state, Operation& op, const Outcome& outcome, std::uint64_t checksum) {
  op.pull.is_moving = false;
  if (op.is_ending() || outcome) return end(state, op, op.is_ending() ? op.outcome : outcome);
  const std::uint64_t expected = std::exchange(op.pull.checksum, checksum);
  op.pull.is_verified = expected != 0 || op.verb == Verb::kCompare;
  end(state, op,
      op.pull.is_verified ? attempt([&] { Checksum::compare(expected, checksum); }) : std::nullopt);
}

void on_deadline(State& state, Operation& op) {
  if (op.pull.has_landed) return relays::stop_waiting(state, op);
  fail(state, op, op.stage == Stage::kAwaitingRoom ? state.items.shortage(*op.item) : timeout_of(state, op));
}

void fail(State& state, Operation& op, const Error& why) {
  if (op.is_ending()) return;
  if (!op.pull.is_moving || TOWLINE_WITHOUT(waiting_for_copy)) return end(state, op, why);
  state.fence(op, why);
  state.emit(Action::Kind::kStop, op.id);
}

}  // namespace towline::protocol::pulls
