#include "protocol/relays.h"

#include "base/safeguard.h"
#include "memory/allocator.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"

namespace towline::protocol::relays {
namespace {

// How long a hop may be silent, unless the push has less than four times that.
constexpr Duration kPatience = std::chrono::seconds(1);
constexpr Duration kLeastPatience = std::chrono::milliseconds(20);
// Each rank before this one that starts again ends this one's lease.
constexpr unsigned kMostRetries = 3;
constexpr std::uint64_t kScratchBytes = kMiB;

// No key from Python starts like this, as it is no UTF-8.
constexpr std::string_view kKeyPrefix = "\xffrelay ";

std::string key_of(Id announcement) { return cat(kKeyPrefix, announcement); }

Error cut_off() {
  return make_error(Code::kExpired, Reason::kLeaseEnded, "the rank no longer passes the push on");
}

Operation* offer_of(const State& state, const Relay& relay) {
  Operation* offer = state.ops.find(relay.offer);
  return offer != nullptr && !offer->is_ending() ? offer : nullptr;
}

void cancel(State& state, OpId id, const Error& why) {
  Operation* op = state.ops.find(id);
  if (op == nullptr) return;
  op->verb == Verb::kRelay ? offers::withdraw(state, *op, why) : pulls::fail(state, *op, why);
}

void schedule(State& state, Relay& relay) {
  state.timers.set(relay, state.now + relay.patience / HopWatch::kReviews);
}

// Null if nobody is to read it, or if that cannot be arranged. The readers then turn to the sender.
Operation* open_offer(State& state, Relay& relay, const std::shared_ptr<const Manifest>& manifest,
                      Item& memory) {
  if (relay.offer != 0 || relay.readers == 0 || state.is_closing) return nullptr;
  Layout layout;
  if (attempt([&] { layout = pulls::layout_for(state, memory, manifest); })) return nullptr;
  auto growing = std::make_unique<Item>(Item::Kind::kTensors, manifest, std::move(layout));
  growing->unwritten = growing->layout.size();
  Operation& offer = state.begin(Verb::kRelay);
  relay.offer = offer.id;
  offer.tag.key = key_of(relay.sender);
  offer.item = &state.items.add(std::move(growing));
  offer.source = &state.items.hold(memory);
  offer.offer.readers = relay.readers;
  offer.offer.ttl = relay.deadline - state.now;
  offers::put(state, offer);
  return &offer;
}

// What has been passed on may never have been confirmed, so its readers start again too.
void rewind(State& state, const Relay& relay) {
  Operation* offer = offer_of(state, relay);
  if (offer == nullptr || offer->item->ready() == 0 || TOWLINE_WITHOUT(rewinding_a_relay)) return;
  offer->item->unwritten = offer->item->layout.size();
  for (const Id id : offers::leases_of(*offer)) {
    if (Lease* lease = state.leases.all.find(id))
      offers::deny(state, *lease,
                   make_error(Code::kExpired, Reason::kLeaseEnded, "the rank has had to start again"));
  }
}

std::uint64_t flow_from(const State& state, const wire::Upstream& upstream) {
  const Session* session = state.peers.session_to(upstream.address);
  return session != nullptr ? session->relayed_flow : 0;
}

void note_landed(State& state, Relay& relay, const Operation& pull, std::uint64_t bytes) {
  Session* session = pull.verb == Verb::kHop ? state.peers.session(pull.session) : nullptr;
  if (session == nullptr || bytes <= relay.watch.landed()) return;
  session->relayed_flow += bytes - relay.watch.landed();
  relay.watch.on_landed(state.now, bytes);
}

void start_hop(State& state, Relay& relay, Operation& pull) {
  Operation& hop = state.begin(Verb::kHop);
  pull.adopt(hop);
  pull.pull.hop = relay.hop = hop.id;
  hop.pull.relay = relay.id;
  hop.address = relay.upstream.address;
  hop.remote.incarnation = relay.upstream.incarnation;
  hop.tag.key = key_of(relay.upstream.relay);
  hop.item = &state.items.hold(*pull.item);
  hop.awaits_streams = pull.awaits_streams;
  // Only the first try can come before the offer.
  hop.timeout = relay.retries == 0 ? kLongestPush : Duration::zero();
  relay.watch = HopWatch(state.now, relay.patience, relay.bytes, flow_from(state, relay.upstream),
                         relay.upstream.is_neighbour);
  pulls::start(state, hop);
  if (!hop.is_ending()) state.timers.set(hop, pull.timer.when());
}

// It reads the push from the sender into one small buffer, over and over, until the next review.
void start_sample(State& state, Relay& relay) {
  const std::uint64_t run = std::min(relay.bytes, kScratchBytes);
  std::vector<Tensor> scratch = Manifest{{{"", {}, {static_cast<std::int64_t>(run)}}}, {}}.allocate();
  const auto base = reinterpret_cast<std::uint64_t>(scratch.front().data);
  std::vector<Segment> segments{{base, run, {{relay.bytes / run, 0}}}};
  if (relay.bytes % run > 0) segments.push_back({base, relay.bytes % run, {}});
  auto item = std::make_unique<Item>(Item::Kind::kTensors, nullptr, Layout(std::move(segments)));
  item->tensors = std::move(scratch);
  Operation& sample = state.begin(Verb::kSample);
  relay.sample = sample.id;
  sample.item = &state.items.add(std::move(item));
  sample.pull.relay = relay.id;
  sample.pull.push = relay.push;
  pulls::fetch(state, sample, relay.name.session, relay.deadline);
}

void review(State& state, Relay& relay, Operation& hop) {
  const std::uint64_t ready =
      hop.pull.grant ? relay.bytes - std::min(relay.bytes, hop.pull.grant->unwritten) : 0;
  Time& next_sample = state.deliveries.next_sample;
  const HopWatch::Verdict verdict =
      relay.watch.review(state.now, ready, flow_from(state, relay.upstream), state.now >= next_sample);
  if (verdict == HopWatch::Verdict::kGoOn || TOWLINE_WITHOUT(watching_a_hop)) return;
  if (verdict != HopWatch::Verdict::kSilent)
    next_sample = verdict == HopWatch::Verdict::kSlow ? state.now : state.now + 2 * relay.patience;
  if (verdict == HopWatch::Verdict::kSample) return void(attempt([&] { start_sample(state, relay); }));
  pulls::fail(state, hop,
              Error(Code::kTimeout, verdict == HopWatch::Verdict::kSilent ? "it is silent" : "it is slow"));
}

void bypass(State& state, Relay& relay) {
  ++state.hops_bypassed;
  relay.upstream = {};
  state.send(relay.name.session, wire::Progress{.request = relay.name.request,
                                                .push = relay.push,
                                                .step = wire::Step::kReserved,
                                                .bypasses = true});
}

// An address that has led nowhere is not waited for again for a while.
bool is_usable(const State& state, const wire::Upstream& upstream) {
  return state.peers.session_to(upstream.address) != nullptr ||
         state.deliveries.dead_ends.find(upstream.address, state.now) == nullptr;
}

void on_hop_ended(State& state, Operation& pull, const Operation& hop) {
  if (!hop.outcome) {
    pull.pull.manifest = hop.pull.manifest;
    pull.pull.destination = hop.pull.destination;
    return pulls::on_copied(state, pull, std::nullopt);
  }
  Relay* relay = state.deliveries.relays.find(hop.pull.relay);
  if (relay == nullptr) return pulls::fail(state, pull, *hop.outcome);
  rewind(state, *relay);
  if (hop.outcome->code() == Code::kExpired && relay->retries++ < kMostRetries)
    return start_hop(state, *relay, pull);
  if (hop.session == 0) state.deliveries.dead_ends.put(hop.address, true, state.now);
  if (state.now >= state.next_bypass_warning && hop.outcome->code() != Code::kNotFound) {
    state.next_bypass_warning = state.now + std::chrono::minutes(1);
    state.warnings.push_back(cat(
        "A push is read from its sender, and not from the rank at ", hop.address, ": ", hop.outcome->what(),
        hop.session == 0 ? ". Let the ranks reach each other at the addresses that the sender uses"
                         : ". Check that rank and its link"));
  }
  bypass(state, *relay);
  pulls::fetch(state, pull, relay->name.session, pull.timer.when());
}

}  // namespace

bool is_key(std::string_view key) { return key.starts_with(kKeyPrefix); }

// A checksum has to come from the sender, and a repeat is only compared.
std::uint64_t name_of(const State& state, const Sender& sender) {
  const Delivery* delivery = sender.delivery;
  const bool is_repeat =
      delivery == nullptr || (delivery->content.empty() && delivery->senders.front() != &sender);
  return state.verifies || is_repeat ? 0 : sender.id;
}

void on_commit(State& state, Session& session, Sender* sender, wire::Commit& commit) {
  if (commit.upstream.address.size() > wire::kMaxKeyBytes) malformed("a commitment is malformed");
  if (const auto known = session.relays.find(commit.request); known != session.relays.end()) {
    Relay& relay = *state.deliveries.relays.find(known->second);
    const std::uint64_t excused = relay.readers - std::min<std::uint64_t>(relay.readers, commit.readers);
    relay.readers -= excused;
    Operation* offer = offer_of(state, relay);
    if (offer == nullptr) return;
    offer->offer.readers -= std::min(offer->offer.readers, excused);
    if (offer->offer.readers == 0) offers::withdraw(state, *offer, std::nullopt);
    return;
  }
  const bool has_a_part = commit.readers > 0 || !commit.upstream.address.empty();
  if (!has_a_part || sender == nullptr || sender->is_committed || name_of(state, *sender) == 0) return;
  Relay& relay = state.deliveries.relays.add(std::make_unique<Relay>());
  session.relays.emplace(commit.request, sender->relay = relay.id);
  relay.name = sender->name;
  relay.sender = sender->id;
  relay.push = sender->push;
  relay.bytes = sender->delivery->manifest->payload_bytes();
  relay.upstream = std::move(commit.upstream);
  relay.readers = commit.readers;
  relay.deadline = sender->timer.when();
  relay.patience = std::clamp((relay.deadline - kSenderGrace - state.now) / 4, kLeastPatience, kPatience);
  schedule(state, relay);
}

void end(State& state, Relay& relay) {
  const std::unique_ptr<Relay> ended = state.deliveries.relays.take(relay.id);
  state.timers.clear(relay);
  state.peers.session(relay.name.session)->relays.erase(relay.name.request);
  for (const OpId op : {relay.offer, relay.sample, relay.hop}) cancel(state, op, cut_off());
}

void on_timer(State& state, Relay& relay) {
  if (state.now >= relay.deadline) return end(state, relay);
  schedule(state, relay);
  cancel(state, relay.sample, by_the_caller());
  Operation* hop = state.ops.find(relay.hop);
  if (hop != nullptr && !hop->is_ending()) review(state, relay, *hop);
  const Operation* offer = offer_of(state, relay);
  if (offer == nullptr) return;
  const bool may_be_slow = offer->item->unwritten > 0 && (hop == nullptr || relay.watch.lags());
  for (const Lease& lease : offer->offer.leases)
    state.send(lease.name.session, wire::Relaying{lease.name.request, may_be_slow});
}

void share(State& state, const Sender& sender) {
  Relay* relay = state.deliveries.relays.find(sender.relay);
  const Delivery& delivery = *sender.delivery;
  if (relay == nullptr || delivery.content.empty() || delivery.item == nullptr ||
      delivery.item->awaits_room())
    return;
  open_offer(state, *relay, delivery.manifest, *delivery.item);
  if (Operation* offer = offer_of(state, *relay); offer != nullptr && delivery.item->is_full)
    offers::grow(state, *offer, relay->bytes);
}

bool attach(State& state, Operation& pull, const Sender& sender, Time deadline) {
  Relay* relay = state.deliveries.relays.find(sender.relay);
  if (relay == nullptr || relay->bytes == 0 || std::exchange(relay->is_attached, true)) return false;
  const Delivery& delivery = *sender.delivery;
  pull.pull.relay = relay->id;
  relay->began = state.now;
  const bool stays_unchanged = !delivery.content.empty() && pull.verb == Verb::kFill;
  Operation* offer = open_offer(state, *relay, delivery.manifest, *pull.item);
  if (offer != nullptr && !stays_unchanged && !TOWLINE_WITHOUT(waiting_for_relay_readers)) {
    pull.adopt(*offer);
    pull.pull.offer = offer->id;
  }
  if (relay->upstream.address.empty()) return false;
  if (!is_usable(state, relay->upstream)) {
    bypass(state, *relay);
    return false;
  }
  state.ops.set_role(pull, Role::kPull);
  pull.stage = Stage::kRelayed;
  pull.enter(Activity::kCopy, state.now);
  pull.result.metadata = delivery.manifest->metadata;
  state.timers.set(pull, deadline);
  start_hop(state, *relay, pull);
  return true;
}

// Senders of one content may order its tensors differently. Such an item is passed on only once it is whole.
void on_progress(State& state, Operation& pull, std::uint64_t bytes) {
  Relay* relay = state.deliveries.relays.find(pull.pull.relay);
  if (relay == nullptr || pull.is_ending() || !pull.pull.is_moving) return;
  if (pull.verb == Verb::kSample) return relay->watch.on_sampled(bytes);
  note_landed(state, *relay, pull, bytes);
  Operation* offer = offer_of(state, *relay);
  if (offer == nullptr ||
      (offer->item->ready() == 0 && pull.pull.manifest->tensors != offer->item->manifest->tensors))
    return;
  offers::grow(state, *offer,
               std::min(bytes, relay->bytes - 1) / Allocator::kAlignment * Allocator::kAlignment);
}

void on_relaying(State& state, const Session& session, const wire::Relaying& word) {
  const Operation* hop = state.ops.find(word.request);
  if (hop == nullptr || hop->verb != Verb::kHop || hop->session != session.id) return;
  if (Relay* relay = state.deliveries.relays.find(hop->pull.relay))
    relay->watch.on_word(state.now, word.may_be_slow);
}

// Its readers get as long again as its own copy took, but never most of the time that the push has left.
bool holds_back(State& state, Operation& pull, const Outcome& outcome) {
  Relay* relay = state.deliveries.relays.find(pull.pull.relay);
  if (relay != nullptr && pull.verb == Verb::kSample && !outcome) relay->watch.on_sampled(relay->bytes);
  if (relay != nullptr && !outcome) note_landed(state, *relay, pull, relay->bytes);
  if (pull.verb != Verb::kFill && pull.verb != Verb::kTake) return false;
  if (relay != nullptr && outcome) rewind(state, *relay);
  if (Operation* offer = relay != nullptr && !outcome ? offer_of(state, *relay) : nullptr)
    offers::grow(state, *offer, relay->bytes);
  if (pull.children == 0) return false;
  if (outcome || relay == nullptr) {
    if (!pull.is_ending()) state.fence(pull, outcome);
    for (const OpId child : {pull.pull.hop, pull.pull.offer}) cancel(state, child, cut_off());
    return true;
  }
  pull.stage = Stage::kRelayed;
  pull.pull.is_released = pull.pull.has_landed = true;
  const Duration wait = std::min(relay->patience + (state.now - relay->began),
                                 (relay->deadline - kSenderGrace - state.now) / 2);
  state.timers.set(pull, std::min(pull.timer.when(), state.now + wait));
  return true;
}

void stop_waiting(State& state, Operation& pull) {
  state.fence(pull, std::nullopt);
  cancel(state, pull.pull.offer, cut_off());
}

void on_child_ended(State& state, Operation& pull, const Operation& child) {
  if (pull.is_ending()) return;
  if (child.verb == Verb::kHop) return on_hop_ended(state, pull, child);
  if (pull.pull.has_landed) state.finish(pull, std::nullopt);
}

}  // namespace towline::protocol::relays
