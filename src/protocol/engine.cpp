#include "protocol/engine.h"

#include "base/heap_reserve.h"
#include "base/safeguard.h"
#include "protocol/absences.h"
#include "protocol/cancels.h"
#include "protocol/deliveries.h"
#include "protocol/dispatch.h"
#include "protocol/follows.h"
#include "protocol/holders.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"
#include "protocol/pushes.h"
#include "protocol/regions.h"
#include "protocol/relays.h"
#include "protocol/returns.h"
#include "protocol/sessions.h"
#include "protocol/streams.h"
#include "protocol/takes.h"
#include "protocol/watches.h"
#include "protocol/writes.h"

namespace towline::protocol {
namespace {

Error node_closed() { return make_error(Code::kCancelled, Reason::kNodeClosed, "the node was closed"); }

std::string name_some(const std::vector<const Tag*>& tags) {
  constexpr std::size_t kNamed = 3;
  std::string text;
  for (std::size_t at = 0; at < std::min(tags.size(), kNamed); ++at)
    text += (at > 0 ? ", " : "") + quote(tags[at]->key);
  return tags.size() > kNamed ? cat(text, " and ", tags.size() - kNamed, " more") : text;
}

bool has_not_started_to_move(const Operation& op) {
  const bool is_waiting = op.stage < Stage::kCopying;
  if (op.verb == Verb::kAppend || op.verb == Verb::kHop) return false;
  return op.role == Role::kTake || op.role == Role::kNext || op.role == Role::kReturned ||
         (is_waiting && op.is_staging()) || (is_waiting && op.role == Role::kPull && op.pull.push == 0);
}

}  // namespace

void Engine::begin_turn(Time now) {
  state_.turn_began = state_.now = now;
  state_.budget =
      TOWLINE_WITHOUT(bounded_turns) ? std::numeric_limits<std::size_t>::max() : state_.steps_per_turn;
}

std::optional<Action> Engine::next_action() {
  do {
    while (performed_ < state_.actions.size()) {
      const Action action = state_.actions[performed_++];
      if (action.kind != Action::Kind::kEraseSession) return action;
      state_.peers.erase(action.id);
    }
    performed_ = 0;
    state_.actions.clear();
  } while (settle());
  return std::nullopt;
}

// Takes one step. Room is decided before a delivery moves, which would otherwise tell its sender to wait.
bool Engine::settle() {
  if (state_.continue_sweeps() || settle_admission()) return true;
  if (!state_.deliveries.has_marked() || !state_.spend()) return false;
  if (Delivery* delivery = state_.deliveries.next_marked()) deliveries::advance(state_, *delivery);
  return true;
}

bool Engine::settle_admission() {
  OpId replaced = 0;
  Item* item = state_.budget > 0 ? state_.items.decide(replaced) : nullptr;
  if (item == nullptr) return false;
  state_.spend();
  Operation* user = state_.ops.find(item->user);
  if (Operation* old = state_.ops.find(replaced)) offers::withdraw(state_, *old, offers::replaced());
  if (user != nullptr && !user->is_ending() && replaced != 0) {
    state_.timers.set(*user, std::max(user->deadline(), state_.now + kFenceTimeout));
  }
  if (user != nullptr) pulls::proceed(state_, *user);
  for (Delivery& delivery : item->deliveries) state_.deliveries.mark(delivery);
  return true;
}

std::unique_ptr<Operation> Engine::take(Operation& op) {
  if (op.pull.sender != 0) deliveries::on_pull_ended(state_, op);
  if (op.parent != 0) on_child_ended(op);
  if (op.verb == Verb::kPut) offers::forget(state_, op);
  const bool receives = op.receives();
  if (Item* source = std::exchange(op.source, nullptr)) {
    if (is_corrupt(op.outcome) && !TOWLINE_WITHOUT(evicting_damaged_content)) state_.items.evict(*source);
    const bool stays = receives && op.verb != Verb::kNext && op.outcome && !is_corrupt(op.outcome) &&
                       !TOWLINE_WITHOUT(keeping_delivery_of_failed_take);
    stays ? returns::keep(state_, op, *source) : state_.items.let_go(*source);
  }
  const std::string& group = op.verb == Verb::kTake ? op.pull.group : op.tag.group;
  if (op.item != nullptr && !group.empty()) op.item->group = group;
  const bool has_result =
      receives || op.verb == Verb::kEmpty || op.verb == Verb::kKeep || op.verb == Verb::kLookup;
  if (op.item != nullptr && (op.outcome || !has_result))
    state_.items.let_go(*std::exchange(op.item, nullptr));
  return state_.ops.take(op);
}

void Engine::on_child_ended(Operation& child) {
  Operation& parent = *state_.ops.find(child.parent);
  --parent.children;
  if (child.verb == Verb::kAppend) {
    streams::on_write_ended(state_, parent, child);
  } else if (child.verb == Verb::kNext) {
    follows::on_read_ended(state_, parent, child);
  } else {
    relays::on_child_ended(state_, parent, child);
  }
  if (parent.is_ending() && parent.stage != Stage::kEnded && parent.children == 0 && !parent.pull.is_moving)
    state_.finish(parent, parent.outcome);
}

// With its budget spent, a turn may have left work that no timer stands for.
Time Engine::next_deadline() const {
  if (state_.budget == 0) return state_.now;
  return std::min({state_.timers.next(), state_.heartbeats.next(), state_.items.next_review()});
}

// A write that is due is revoked before its session's permit is renewed, or the renewal would keep it
// waiting.
void Engine::tick() {
  while (state_.timers.next() <= state_.now) {
    // Room and deliveries that are there must not be missed by an operation whose time is up.
    while (settle()) {
    }
    if (!state_.spend()) break;
    on_timer(state_.timers.pop(state_.now));
  }
  while (const SessionId session = state_.heartbeats.pop(state_.now))
    sessions::on_timer(state_, *state_.peers.session(session));
}

void Engine::on_timer(Id id) {
  if (Operation* op = state_.ops.find(id)) return on_deadline(*op);
  if (Peer* peer = state_.peers.find_by_id(id)) return state_.peers.on_timer(*peer, state_.now);
  if (Delivery* delivery = state_.deliveries.find(id)) return deliveries::on_timer(state_, *delivery);
  if (Sender* sender = state_.deliveries.senders.find(id)) return deliveries::on_timer(state_, *sender);
  if (Relay* relay = state_.deliveries.relays.find(id)) return relays::on_timer(state_, *relay);
  if (Lease* lease = state_.leases.all.find(id)) {
    if (lease->stage == Lease::Stage::kWaiting) return absences::on_timer(state_, *lease);
    offers::deny(state_, *lease,
                 make_error(Code::kExpired, Reason::kLeaseEnded,
                            lease->stage == Lease::Stage::kFollowing ? "the next chunk stayed unread for"
                                                                     : "the read outlasted",
                            " the source's max_lease of ", format_duration(state_.max_lease)));
  }
}

void Engine::on_deadline(Operation& op) {
  if (op.stage == Stage::kFencing) {
    state_.ops.set_unfenced(op);
    return state_.emit(Action::Kind::kReport, op.id);
  }
  if (op.role == Role::kStaging || op.role == Role::kPull) return pulls::on_deadline(state_, op);
  if (op.role == Role::kOffer || op.role == Role::kStream) return offers::on_ttl(state_, op);
  if (op.role == Role::kAppend) return streams::on_write_deadline(state_, op);
  if (op.role == Role::kFollow) return follows::on_timer(state_, op);
  if (op.role == Role::kNext) return follows::on_read_deadline(state_, op);
  if (op.role == Role::kPush) return pushes::on_deadline(state_, op);
  if (op.role == Role::kWrite) return writes::on_deadline(state_, op);
  if (op.role == Role::kCancel) return cancels::on_deadline(state_, op);
  if (op.role == Role::kTake) return takes::on_deadline(state_, op);
  op.role == Role::kWatch ? watches::report_start(state_, op) : returns::drop(state_, op);
}

Operation& Engine::add(std::unique_ptr<Operation>& op, std::unique_ptr<Item>& memory, bool stages) {
  check_open();
  if (op->verb != Verb::kCancel) check_heap_reserve();
  if (state_.ops.size() >= kMaxOperations && op->verb <= Verb::kKeep) {
    fail(Code::kUnavailable, Reason::kLimit, "the node has ", state_.ops.size(),
         " operations under way; the limit is ", kMaxOperations, ", so wait for some or cancel them");
  }
  if (memory && memory->kind == Item::Kind::kExposed) regions::check(state_, *memory, "this process");
  Operation& added = state_.ops.add(std::move(op));
  added.began = state_.now;
  if (stages) state_.ops.set_role(added, Role::kStaging);
  if (!memory) return added;
  memory->user = added.id;
  (stages ? added.source : added.item) = &state_.items.add(std::move(memory));
  return added;
}

void Engine::start(Operation& op) {
  const bool wants_content = op.verb == Verb::kLookup || op.verb == Verb::kKeep;
  Item* resident = wants_content ? state_.items.find_resident(op.content) : nullptr;
  if (op.is_counted_lookup) state_.items.count_request(resident != nullptr);
  op.number = resident != nullptr ? 1 : 0;
  if (resident != nullptr) return pulls::hand(state_, op, *resident, resident->manifest->metadata, kNever);
  if (op.verb == Verb::kAppend) return streams::append(state_, op);
  if (op.verb == Verb::kPut && op.is_staging()) offers::expect(state_, op);
  if (op.is_staging()) return pulls::stage(state_, op);
  if (op.verb == Verb::kStream) return streams::open(state_, op);
  if (op.verb == Verb::kFollow) return follows::start(state_, op);
  if (op.verb == Verb::kNext) return follows::read(state_, op);
  if (op.verb == Verb::kGet || op.verb == Verb::kDescribe || op.verb == Verb::kRead)
    return pulls::start(state_, op);
  if (op.verb == Verb::kPut) return offers::put(state_, op);
  if (op.verb == Verb::kPush) return pushes::start(state_, op);
  if (op.verb == Verb::kTake) return takes::start(state_, op);
  if (op.verb == Verb::kCancel) return cancels::start(state_, op);
  if (op.verb == Verb::kWatch) return watches::start(state_, op);
  op.verb == Verb::kLookup ? state_.finish(op, std::nullopt) : writes::start(state_, op);
}

void Engine::withdraw(Operation& op, Range removed) {
  const Error why = make_error(Code::kExpired, Reason::kNotRegistered, "the region at ", hex(removed.offset),
                               " was unregistered in mid-transfer");
  state_.sweep(regions::withdraw(state_, op, removed), [this, why](Id user) {
    if (Lease* lease = state_.leases.all.find(user)) offers::deny(state_, *lease, why);
    cancel(user, why);
  });
}

void Engine::on_streams_finished(Operation& op) {
  op.awaits_streams = false;
  if (Operation* hop = state_.ops.find(op.pull.hop)) {
    hop->awaits_streams = false;
    pulls::proceed(state_, *hop);
  }
  if (op.role == Role::kStaging || op.role == Role::kPull) return pulls::proceed(state_, op);
  if (op.role == Role::kAppend) return streams::advance(state_, *state_.ops.find(op.parent));
  offers::on_ready(state_, op);
}

void Engine::grow(OpId id, std::uint64_t bytes) {
  Operation* op = state_.ops.find(id);
  if (op != nullptr && op->role == Role::kOffer) offers::grow(state_, *op, bytes);
}

void Engine::cancel(OpId id, const Error& why) {
  Operation* op = state_.ops.find(id);
  if (op == nullptr || op->is_ending()) return;
  if (op->role == Role::kStaging || op->role == Role::kPull) return pulls::fail(state_, *op, why);
  if (op->role == Role::kOffer) return offers::withdraw(state_, *op, why);
  if (op->role == Role::kStream) return streams::abort(state_, *op, why);
  if (op->role == Role::kAppend) return streams::fail_write(state_, *op, why);
  if (op->role == Role::kFollow) return follows::stop(state_, *op, why);
  if (op->role == Role::kPush) return pushes::fail(state_, *op, why);
  if (op->role == Role::kWrite) return writes::fail(state_, *op, why);
  if (op->role == Role::kCancel) return cancels::finish(state_, *op, why);
  if (op->role == Role::kTake) return takes::fail(state_, *op, why);
  if (op->role == Role::kWatch) return watches::stop(state_, *op, why);
  op->role == Role::kReturned ? returns::drop(state_, *op) : state_.finish(*op, why);
}

std::size_t Engine::cancel(const Filter& filter, const std::vector<OpId>& ops, const Error& why) {
  state_.deliveries.forbid(filter, state_.now);
  std::vector<Id> ids = state_.deliveries.find(filter);
  const std::size_t count = ids.size();
  ids.insert(ids.end(), ops.begin(), ops.end());
  const auto visit = [this, why](Id id) {
    if (Delivery* delivery = state_.deliveries.find(id))
      deliveries::end(state_, *delivery, Trigger::kCancel, why);
    cancel(id, why);
  };
  state_.sweep(std::move(ids), visit);
  return count;
}

std::size_t Engine::clear_cache() {
  std::vector<Id> ids = state_.items.with_content();
  const std::size_t count = ids.size();
  state_.sweep(std::move(ids), [this](Id id) {
    if (Item* item = state_.items.find(id)) state_.items.evict(*item);
  });
  return count;
}

void Engine::drain() {
  if (std::exchange(state_.is_closing, true)) return;
  warn_of_losses();
  const auto is_concerned = [](const Operation& op) {
    return op.role == Role::kOffer || op.role == Role::kStream || has_not_started_to_move(op);
  };
  state_.sweep(state_.ops.ids(is_concerned), [this, why = node_closed()](OpId id) {
    Operation* op = state_.ops.find(id);
    if (op != nullptr && op->role == Role::kOffer && op->stage == Stage::kOpen)
      offers::retire(state_, *op, why);
    if (op != nullptr && op->role == Role::kStream) streams::on_node_closing(state_, *op, why);
    if (op != nullptr && has_not_started_to_move(*op)) cancel(id, why);
  });
  state_.sweep(state_.deliveries.find(Filter{}), [this](Id id) {
    Delivery* delivery = state_.deliveries.find(id);
    if (delivery == nullptr || delivery->state >= DeliveryState::kReady || delivery->take != 0) return;
    deliveries::end(state_, *delivery, Trigger::kFail,
                    make_error(Code::kUnavailable, Reason::kNodeClosed, "the node is closing"));
  });
}

void Engine::warn_of_losses() {
  std::vector<const Operation*> unread;
  for (const auto& [key, line] : state_.leases.keys) {
    const Operation* op = line.offer;
    if (op != nullptr && op->offer.readers > op->offer.lease_count && !op->offer.is_for_anybody &&
        op->verb != Verb::kRelay)
      unread.push_back(op);
  }
  std::ranges::sort(unread, {}, &Operation::turn);
  std::vector<const Tag*> tags;
  tags.reserve(unread.size());
  for (const Operation* op : unread) tags.push_back(&op->tag);
  if (!tags.empty()) {
    state_.warnings.push_back(
        cat("The node is closing with ", tags.size(),
            " unread offer(s), which no reader can get from now on: ", name_some(tags),
            ". Wait for each put's result() before the node closes or the process exits, or cancel it"));
  }
  tags.clear();
  for (const Id id : state_.deliveries.find(Filter{})) {
    const Delivery& delivery = *state_.deliveries.find(id);
    if (delivery.state == DeliveryState::kReady && (!state_.is_store || delivery.content.empty()))
      tags.push_back(&delivery.tag);
  }
  if (tags.empty()) return;
  std::ranges::sort(tags, {}, &Tag::key);
  state_.warnings.push_back(cat(
      "The node is closing with ", tags.size(), " pushed item(s) that nobody has taken: ", name_some(tags),
      ". Their senders were told of success; take or cancel each before the node closes"));
}

// No other work is left that this could delay.
void Engine::abort() {
  drain();
  state_.budget = std::numeric_limits<std::size_t>::max();
  while (state_.continue_sweeps()) {
  }
  const Error gone = make_error(Code::kPeerLost, Reason::kPeerClosed, "the peer closed its node");
  const auto is_cut_short = [](const Operation& op) { return op.role == Role::kStream && !op.is_ending(); };
  for (const OpId id : state_.ops.ids(is_cut_short)) {
    state_.warnings.push_back(cat("The node is closing with the stream ", quote(state_.ops.find(id)->tag.key),
                                  " not read to its end. Wait for the result() of its close() before the "
                                  "node closes or the process exits"));
    cancel(id, node_closed());
  }
  for (const OpId op : state_.ops.ids([](const Operation& one) { return one.verb < Verb::kFill; }))
    cancel(op, node_closed());
  for (const SessionId session : state_.peers.open_sessions())
    sessions::leave(state_, session, node_closed(), gone);
  for (const Id id : state_.deliveries.find(Filter{})) {
    if (Delivery* delivery = state_.deliveries.find(id))
      deliveries::end(state_, *delivery, Trigger::kFail, gone);
  }
  clear_cache();
}

void Engine::accepted(SessionId session, Duration their_timeout) {
  sessions::open(state_, session, nullptr, their_timeout);
}

void Engine::introduced(SessionId id, std::string address, wire::Abilities abilities) {
  Session* session = state_.open_session(id);
  if (session == nullptr) return;
  session->address = address.empty() ? "a peer" : std::move(address);
  session->abilities = abilities;
}

void Engine::opened(const std::string& address, Contact contact, Duration their_timeout) {
  Peer& peer = *state_.peers.find(address);
  Session& session = sessions::open(state_, contact.session, &peer, their_timeout);
  session.abilities = contact.abilities;
  session.incarnation = contact.incarnation;
  session.host = contact.host;
  session.clock = {contact.clock, state_.now};
  peer.ranks = std::move(contact.ranks);
  peer.ranks_later = contact.ranks_later;
  sessions::on_contact(state_, peer);
}

void Engine::dial_failed(const std::string& address, const Error& why, bool is_lasting) {
  Peer& peer = *state_.peers.find(address);
  peer.problem = why;
  peer.is_lasting = is_lasting;
  state_.peers.retry_later(peer, state_.now);
  sessions::on_unreachable(state_, peer);
}

void Engine::heard(SessionId id) {
  Session* session = state_.open_session(id);
  if (session == nullptr) return;
  session->heard = state_.now;
  session->is_excused = false;
}

void Engine::received(SessionId id, wire::Message&& message) {
  Session* session = state_.open_session(id);
  if (session == nullptr) return;
  if (const Outcome problem = attempt([&] { dispatch(*this, *session, message); }))
    sessions::leave(state_, id, *problem, *problem);
}

void Engine::closed(SessionId session, const Error& why, bool is_trouble) {
  sessions::close(state_, session, why, is_trouble);
}

bool Engine::is_idle() const {
  for (const Role role : {Role::kStaging, Role::kPull, Role::kOffer, Role::kPush, Role::kWrite, Role::kCancel,
                          Role::kWithdrawal, Role::kStream, Role::kAppend, Role::kNext}) {
    if (state_.ops.count(role) > 0) return false;
  }
  return state_.leases.active == 0 && state_.leases.closing == 0;
}

void Engine::check_open() const {
  if (state_.is_closing) throw node_is_closed();
}

void Engine::report(Stats& stats) const {
  state_.items.report(stats);
  report_holders(state_, stats);
  stats.offers = state_.ops.count(Role::kOffer);
  stats.pushes = state_.ops.count(Role::kPush) + state_.ops.count(Role::kWrite);
  stats.leases = state_.leases.active;
  stats.waiting_readers = state_.leases.waiting;
  stats.gets = state_.ops.count(Role::kPull);
  stats.deliveries = state_.deliveries.size();
  stats.takes = state_.ops.count(Role::kTake);
  stats.streams = state_.ops.count(Role::kStream) + state_.ops.count(Role::kFollow);
  stats.store_reads = {{"found", state_.store_reads_found}, {"absent", state_.store_reads_absent}};
  stats.hops_bypassed = state_.hops_bypassed;
  stats.pushes_failed = state_.pushes_failed;
  stats.peers_dropped = state_.peers_dropped;
  stats.bytes_verified += state_.chunk_bytes_verified;
  stats.sessions = state_.peers.open_sessions().size();
  for (const Transport transport : {Transport::kShm, Transport::kTcp, Transport::kRdma}) {
    stats.bytes_sent[std::string(name(transport))] =
        state_.bytes_sent.at(static_cast<std::size_t>(transport));
    const std::uint64_t inlined = state_.chunk_bytes.at(static_cast<std::size_t>(transport));
    if (inlined == 0) continue;
    stats.bytes_received[std::string(name(transport))] += inlined;
    stats.bytes_by_route["inline"] += inlined;
  }
}

void Engine::report(SessionId id, PeerStats& peer) {
  const Session* session = state_.open_session(id);
  if (session == nullptr) return;
  peer.bytes_received += session->bytes_received;
  peer.bytes_sent += session->bytes_sent;
  peer.leases += session->active_leases;
  peer.bytes_leased += session->bytes_leased;
}

}  // namespace towline::protocol
