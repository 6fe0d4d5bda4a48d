#include "protocol/offers.h"

#include "base/heap_reserve.h"
#include "base/safeguard.h"
#include "memory/checksum.h"
#include "protocol/absences.h"
#include "protocol/errors.h"
#include "protocol/parts.h"
#include "protocol/pulls.h"
#include "protocol/regions.h"
#include "protocol/relays.h"
#include "protocol/sessions.h"
#include "protocol/streams.h"

namespace towline::protocol::offers {
namespace {

// An offer with so many readers is for whoever may come, and waits for nobody.
constexpr std::uint64_t kAnyReaders = 1000;
constexpr std::uint64_t kEndless = PutOptions::kAnyReaders / 2;

bool has_a_reader_left(const Operation* offer) {
  return offer != nullptr && offer->offer.lease_count < offer->offer.readers;
}

void tidy(State& state, const std::string& key) {
  const auto found = state.leases.keys.find(key);
  const LeaseTable::Key& line = found->second;
  if (line.offer == nullptr && line.waiting.empty() && line.describing.empty() && line.staging.empty())
    state.leases.keys.erase(found);
}

bool is_listed(const Operation& op) {
  return (op.role == Role::kOffer || op.role == Role::kStream) && op.stage == Stage::kOpen;
}

void stop_waiting(State& state, Lease& lease) {
  if (!lease.link.is_linked()) return;
  lease.link.unlink();
  --state.leases.waiting;
  state.timers.clear(lease);
  tidy(state, lease.key);
}

void erase(State& state, Lease& lease) {
  if (Session* session = state.peers.session(lease.name.session)) session->leases.erase(lease.name.request);
  if (lease.item != nullptr) state.items.let_go(*lease.item);
  state.leases.all.take(lease.id);
}

void finish_if_quiet(State& state, Operation& op) {
  if (op.is_ending() && op.offer.leases.empty() && op.offer.revocations == 0) state.finish(op, op.outcome);
}

// Gives the offer its outcome. Its leases must have ended, or be about to.
void end(State& state, Operation& op, const Outcome& outcome) {
  unlist(state, op, outcome);
  state.fence(op, outcome);
  finish_if_quiet(state, op);
}

// A checksum needs the whole item.
bool must_wait(const State& state, const Lease& lease) {
  const bool needs_all = state.verifies || lease.abilities.verify;
  return (lease.offer != nullptr && lease.offer->awaits_streams) || (needs_all && lease.item->unwritten > 0);
}

// Returns whether the lease has ended with its grant, as nobody counts its readers.
bool send_or_open(State& state, Lease& lease) {
  parts::choose(state, lease);
  state.peers.session(lease.name.session)->bytes_leased += lease.layout.size();
  const bool is_small = state.is_small(lease.layout) && lease.unwritten() == 0;
  lease.needs_sum = lease.checksum == 0 && (state.verifies || lease.abilities.verify);
  if (is_small && std::exchange(lease.needs_sum, false)) lease.checksum = Checksum::of(lease.layout);
  if (!is_small || (lease.layout.size() > 0 && !state.outbox->has_room(lease.name.session))) {
    state.emit(Action::Kind::kOpenLease, lease.id);
    lease.stage = Lease::Stage::kOpen;
    return false;
  }
  wire::Grant grant = grant_of(lease);
  grant.route = wire::Route::kInline;
  if (lease.offer != nullptr && lease.offer->trace) lease.offer->trace->route = "inline";
  grant.payload.source = &lease.layout;
  const bool is_read_by_address = lease.item->kind == Item::Kind::kExposed && lease.offer == nullptr;
  const bool is_final = grant.is_final = is_read_by_address && lease.notes.empty();
  state.try_send(lease.name.session, std::move(grant));
  lease.stage = Lease::Stage::kInline;
  return is_final;
}

void grant(State& state, Lease& lease) {
  if (state.open_session(lease.name.session) == nullptr) return;
  if (Operation* offer = lease.offer)
    offer->enter(offer->awaits_streams ? Activity::kWaitForGpu : Activity::kCopy, state.now);
  bool is_final = false;
  const Outcome problem =
      must_wait(state, lease) ? std::nullopt : attempt([&] { is_final = send_or_open(state, lease); });
  if (problem) return deny(state, lease, *problem);
  if (is_final) return end_lease(state, lease, true);
  if (lease.timer.when() == kNever) state.timers.set(lease, state.now + state.max_lease);
}

// Passes the offer's free readers to those that wait, one step of a sweep at a time.
void serve(State& state, OpId id) {
  Operation* op = state.ops.find(id);
  if (op == nullptr || !is_listed(*op) || !has_a_reader_left(op)) return;
  Lease* next = state.leases.keys.at(op->tag.key).waiting.front();
  if (next == nullptr) return;
  stop_waiting(state, *next);
  state.open_session(next->name.session) != nullptr ? lend_from(state, *next, *op) : erase(state, *next);
  state.later([&state, id] { serve(state, id); });
}

// Throws unless the key's stream or offer may make way for `op`.
void check_key(const Operation* earlier, const Operation& op) {
  const bool is_stream = earlier != nullptr && earlier->verb == Verb::kStream;
  if (earlier == nullptr || (is_stream ? !streams::needs_its_key(*earlier) : op.verb != Verb::kStream))
    return;
  fail(Code::kInvalidArgument, Reason::kKeyInUse, "the key already has ", is_stream ? "a stream" : "an offer",
       hint(is_stream ? "use another key, or wait until that is closed and its readers have come"
                      : "use another key"));
}

// False if the lease has been denied.
bool suits(State& state, Lease& lease, const Operation& offer) {
  const bool is_stream = offer.verb == Verb::kStream;
  if (is_stream == (lease.want == wire::Want::kStream)) return true;
  deny(state, lease,
       make_error(Code::kInvalidArgument, Reason::kMismatch, "the key names ",
                  is_stream ? "a stream" : "an item, not a stream",
                  hint("read it with ", is_stream ? "read_stream" : "get")));
  return false;
}

void describe(State& state, Lease& lease, const std::shared_ptr<const Manifest>& manifest) {
  const Outcome problem = attempt([&] {
    state.try_send(lease.name.session, wire::Grant{.request = lease.name.request,
                                                   .manifest = manifest,
                                                   .route = wire::Route::kInline,
                                                   .is_final = true});
  });
  problem ? deny(state, lease, *problem) : end_lease(state, lease, false);
}

void describe(State& state, Lease& lease, const Operation& offer) {
  if (suits(state, lease, offer)) describe(state, lease, offer.item->manifest);
}

void describe_to_all(State& state, const Operation& op, const LeaseTable::Key& key) {
  std::vector<Id> waiting;
  for (const Lease& lease : key.describing) waiting.push_back(lease.id);
  state.sweep(std::move(waiting),
              [&state, manifest = op.item != nullptr ? op.item->manifest : nullptr, id = op.id](Id next) {
                Lease* lease = state.leases.all.find(next);
                const Operation* offer = state.ops.find(id);
                if (lease != nullptr && manifest) describe(state, *lease, manifest);
                if (lease != nullptr && !manifest && offer != nullptr) suits(state, *lease, *offer);
              });
}

void overtake(State& state, LeaseTable::Key& key, const Operation& op) {
  std::vector<OpId> earlier;
  while (!key.staging.empty() && key.staging.front()->turn < op.turn && !TOWLINE_WITHOUT(order_of_puts)) {
    earlier.push_back(key.staging.front()->id);
    key.staging.front()->offer.is_overtaken = true;
    key.staging.front()->in_line.unlink();
  }
  if (earlier.empty()) return;
  state.sweep(std::move(earlier), [&state](OpId id) {
    if (Operation* put = state.ops.find(id)) pulls::fail(state, *put, replaced());
  });
}

void leave_stream(State& state, Lease& lease, const Outcome& why) {
  Operation& stream = *lease.offer;
  lease.link.unlink();
  --stream.offer.lease_count;
  state.timers.clear(lease);
  streams::on_reader_left(state, stream, lease, why);
  erase(state, lease);
  if (state.leases.waiting > 0) state.later([&state, id = stream.id] { serve(state, id); });
}

}  // namespace

void expect(State& state, Operation& op) {
  LeaseTable::Key& key = state.leases.keys[op.tag.key];
  key.staging.push_back(op.in_line);
  check_key(key.offer, op);
}

void forget(State& state, Operation& op) {
  if (!op.in_line.is_linked()) return;
  if (op.outcome) absences::remember(state, op, op.outcome);
  op.in_line.unlink();
  tidy(state, op.tag.key);
}

void put(State& state, Operation& op) {
  if (op.offer.is_overtaken) return state.finish(op, replaced());
  const auto known = state.leases.keys.find(op.tag.key);
  if (Operation* earlier = known != state.leases.keys.end() ? known->second.offer : nullptr) {
    if (const Outcome problem = attempt([&] { check_key(earlier, op); })) return state.finish(op, problem);
    earlier->verb == Verb::kStream ? streams::retire(state, *earlier, replaced())
                                   : withdraw(state, *earlier, replaced());
  }
  LeaseTable::Key& key = state.leases.keys[op.tag.key];
  key.offer = &op;
  op.in_line.unlink();
  state.ops.set_role(op, op.verb == Verb::kStream ? Role::kStream : Role::kOffer);
  op.stage = Stage::kOpen;
  op.enter(Activity::kWaitForPeer, state.now);
  op.offer.is_for_anybody = op.verb == Verb::kPut && op.offer.readers >= kAnyReaders;
  if (op.item != nullptr) state.items.set_offered(*op.item, op.id);
  state.timers.set(op, state.now + op.offer.ttl);
  if (op.verb == Verb::kPut) overtake(state, key, op);
  if (!key.describing.empty()) describe_to_all(state, op, key);
  serve(state, op.id);
}

void unlist(State& state, const Operation& op, const Outcome& outcome) {
  if (!is_listed(op)) return;
  absences::remember(state, op, outcome);
  state.leases.keys.at(op.tag.key).offer = nullptr;
  tidy(state, op.tag.key);
}

void open(State& state, Operation& op, Role role) {
  state.ops.set_role(op, role);
  op.stage = Stage::kOpen;
  op.enter(Activity::kWaitForPeer, state.now);
  op.offer.readers = std::numeric_limits<std::uint64_t>::max();
}

void withdraw(State& state, Operation& op, const Outcome& outcome) {
  if (op.is_ending()) return;
  std::vector<Id> leases = leases_of(op);
  end(state, op, outcome);
  if (leases.empty()) return;
  const Error why =
      make_error(Code::kExpired, Reason::kLeaseEnded, "the source withdrew the offer during the read (",
                 outcome ? outcome->what() : "it is complete", ")");
  state.sweep(std::move(leases), [&state, why](Id id) {
    if (Lease* lease = state.leases.all.find(id)) deny(state, *lease, why);
  });
}

void retire(State& state, Operation& op, const Error& why) {
  if (op.offer.leases.empty()) return end(state, op, why);
  unlist(state, op, why);
  op.stage = Stage::kRetired;
  op.outcome = why;
  state.timers.clear(op);
}

void on_ttl(State& state, Operation& op) {
  const std::uint64_t missing = op.offer.readers - (op.verb == Verb::kStream ? op.offer.lease_count : 0);
  const Error why =
      make_error(Code::kExpired, Reason::kTtlPassed, "the ttl of ", format_duration(op.offer.ttl), " passed",
                 missing > kEndless ? "" : cat(" before ", missing, " more reader(s) came"));
  op.verb == Verb::kStream ? streams::retire(state, op, why) : retire(state, op, why);
}

Error replaced() {
  return make_error(Code::kExpired, Reason::kReplaced, "the offer was replaced by a later put");
}

void grow(State& state, Operation& op, std::uint64_t bytes) {
  Item& item = *op.item;
  if (bytes <= item.ready()) return;
  item.unwritten = item.layout.size() - std::min(bytes, item.layout.size());
  on_ready(state, op);
}

void on_ready(State& state, Operation& op) {
  state.sweep(leases_of(op), [&state](Id id) {
    Lease* lease = state.leases.all.find(id);
    if (lease == nullptr) return;
    if (lease->stage == Lease::Stage::kOpen) state.emit(Action::Kind::kGrowLease, id);
    if (lease->stage == Lease::Stage::kHeld && !lease->offer->is_ending()) grant(state, *lease);
  });
}

void on_get(State& state, Session& session, wire::Get& get) {
  if (get.key.size() > wire::kMaxKeyBytes) malformed("a request is malformed");
  Lease* lease = add_lease(state, session, get.request, get.abilities);
  if (lease == nullptr) return;
  lease->want = get.want;
  lease->choice = {std::move(get.select), std::move(get.only)};
  if (get.want == wire::Want::kChunk) return streams::lend_chunk(state, *lease, get.push, get.chunk);
  const bool describes = get.want == wire::Want::kManifest;
  if (get.push != 0) {
    Operation* op = state.ops.find(get.push);
    const bool is_open =
        op != nullptr && (op->role == Role::kPush || op->role == Role::kWrite) && !op->is_ending();
    return is_open && op->item != nullptr
               ? lend_from(state, *lease, *op)
               : deny(state, *lease,
                      make_error(Code::kNotFound, Reason::kKeyNotOffered, "the peer has no such key"));
  }
  const bool asks_store =
      state.is_store && !state.is_closing && get.want != wire::Want::kStream && !relays::is_key(get.key);
  if (asks_store) {
    Item* resident = state.items.find_resident(get.key);
    if (resident != nullptr && describes) return describe(state, *lease, resident->manifest);
    if (resident != nullptr) ++state.store_reads_found;
    if (resident != nullptr) return lend(state, *lease, state.items.hold(*resident));
  }
  const auto key = state.leases.keys.find(get.key);
  Operation* offer = key == state.leases.keys.end() ? nullptr : key->second.offer;
  if (offer != nullptr && describes) return describe(state, *lease, *offer);
  if (offer == nullptr && get.want == wire::Want::kStream && streams::tell_of_abort(state, *lease, get.key))
    return;
  if (has_a_reader_left(offer) && (key->second.waiting.empty() || !get.wait))
    return lend_from(state, *lease, *offer);
  if (asks_store && !describes && !get.wait && offer == nullptr) ++state.store_reads_absent;
  if (!get.wait) return deny(state, *lease, absences::why_not(state, get.key));
  lease->key = std::move(get.key);
  LeaseTable::Key& line = state.leases.keys[lease->key];
  (describes ? line.describing : line.waiting).push_back(lease->link);
  ++state.leases.waiting;
  absences::plan_word(state, *lease, std::chrono::milliseconds(get.patience_ms));
}

Lease* add_lease(State& state, Session& session, wire::RequestId request, wire::Abilities abilities) {
  const Outcome refusal = attempt([&] {
    check_heap_reserve();
    check_request_limit(session.leases.size(), "reads");
  });
  if (refusal) return state.send(session.id, wire::Deny{request, refusal}), nullptr;
  const auto [known, is_new] = session.leases.try_emplace(request);
  if (!is_new) malformed("a request is malformed");
  Lease& lease = state.leases.all.add(std::make_unique<Lease>());
  known->second = lease.id;
  lease.name = {session.id, request};
  lease.abilities = abilities;
  return &lease;
}

void lend(State& state, Lease& lease, Item& item) {
  lease.item = &item;
  lease.stage = Lease::Stage::kHeld;
  ++state.leases.active;
  ++state.peers.session(lease.name.session)->active_leases;
  grant(state, lease);
}

void lend_from(State& state, Lease& lease, Operation& offer) {
  if (!suits(state, lease, offer)) return;
  lease.offer = &offer;
  offer.offer.leases.push_back(lease.link);
  ++offer.offer.lease_count;
  offer.verb == Verb::kStream ? streams::on_reader(state, offer, lease)
                              : lend(state, lease, state.items.hold(*offer.item));
}

std::vector<Id> leases_of(const Operation& op) {
  std::vector<Id> ids;
  for (const Lease& lease : op.offer.leases) ids.push_back(lease.id);
  return ids;
}

wire::Grant grant_of(const Lease& lease) {
  return {.request = lease.name.request,
          .manifest = lease.manifest,
          .unwritten = lease.unwritten(),
          .checksum = lease.checksum,
          .is_for_anybody = lease.offer != nullptr && lease.offer->offer.is_for_anybody};
}

// A request that is unknown is one whose release crossed its denial.
void on_release(State& state, Session& session, const wire::Release& release) {
  const auto found = session.leases.find(release.request);
  if (found == session.leases.end()) return;
  Lease& lease = *state.leases.all.find(found->second);
  if (release.corrupt && lease.item != nullptr && !TOWLINE_WITHOUT(evicting_damaged_content))
    state.items.evict(*lease.item);
  end_lease(state, lease, release.consumed);
}

void deny(State& state, Lease& lease, const Error& why) {
  if (lease.stage == Lease::Stage::kRevoked) return;
  state.send(lease.name.session, wire::Deny{lease.name.request, why});
  end_lease(state, lease, false, why);
}

void end_lease(State& state, Lease& lease, bool is_consumed, const Outcome& why) {
  if (lease.stage == Lease::Stage::kRevoked) return;
  if (lease.stage == Lease::Stage::kFollowing) return leave_stream(state, lease, why);
  if (lease.stage == Lease::Stage::kWaiting) {
    stop_waiting(state, lease);
    return erase(state, lease);
  }
  if (is_consumed) sessions::count_sent(state, lease.name.session, lease.layout.size());
  if (is_consumed) regions::queue_notes(state, lease.notes);
  state.timers.clear(lease);
  --state.leases.active;
  if (Session* session = state.peers.session(lease.name.session)) {
    --session->active_leases;
    session->bytes_leased -= lease.layout.size();
  }
  lease.link.unlink();
  Operation* op = lease.offer;
  if (is_consumed && op != nullptr && op->verb == Verb::kPut &&
      state.open_session(lease.name.session) != nullptr)
    op->offer.note_reader(state.outbox->peer_name(lease.name.session));
  const bool is_in_use = lease.stage == Lease::Stage::kOpen && !TOWLINE_WITHOUT(waiting_for_revocation);
  if (is_in_use) state.emit(Action::Kind::kCloseLease, lease.id);
  is_in_use ? void(lease.stage = Lease::Stage::kRevoked) : erase(state, lease);
  (op != nullptr ? op->offer.revocations : state.leases.closing) += is_in_use ? 1 : 0;
  if (op == nullptr) return;

  if (--op->offer.lease_count == 0) op->enter(Activity::kWaitForPeer, state.now);
  if (op->is_ending()) return finish_if_quiet(state, *op);
  if (is_consumed && --op->offer.readers == 0) return end(state, *op, std::nullopt);
  if (!is_consumed && !op->offer.retries) {
    return withdraw(
        state, *op,
        make_error(Code::kExpired, Reason::kLeaseEnded, "a reader gave up, was lost or was too slow"));
  }
  if (op->stage == Stage::kRetired && op->offer.leases.empty()) return end(state, *op, op->outcome);
  if (state.leases.waiting > 0) state.later([&state, id = op->id] { serve(state, id); });
}

void on_quiet(State& state, Lease& lease) {
  Operation* op = lease.offer;
  erase(state, lease);
  --(op != nullptr ? op->offer.revocations : state.leases.closing);
  if (op != nullptr) finish_if_quiet(state, *op);
}

}  // namespace towline::protocol::offers
