#include "protocol/engine.h"

#include <algorithm>

namespace towline::protocol {
namespace {

constexpr std::size_t kUsualActions = 32;

Error node_closed() { return {Code::kCancelled, "the node was closed"}; }

bool is_same_part(const Selection& left, const Selection& right) {
  return std::ranges::equal(left, right, [](const Index& one, const Index& other) {
    return std::tie(one.kind, one.start, one.stop, one.step, one.list) ==
           std::tie(other.kind, other.start, other.stop, other.step, other.list);
  });
}

bool serves(const Receipt& receipt, const Receipt& asked, const Manifest* out) {
  return receipt.address == asked.address && receipt.content == asked.content &&
         is_same_part(receipt.select, asked.select) &&
         (out == nullptr || !attempt([&] { receipt.manifest->check_fit(*out); }));
}

std::string name_some(const std::vector<std::string>& keys) {
  constexpr std::size_t kNamed = 3;
  std::string text;
  for (std::size_t at = 0; at < std::min(keys.size(), kNamed); ++at)
    text += (at > 0 ? ", " : "") + quote(keys[at]);
  return keys.size() > kNamed ? cat(text, " and ", keys.size() - kNamed, " more") : text;
}

}  // namespace

Engine::Engine(const Options& options)
    : peer_timeout_(to_duration(options.peer_timeout, "peer_timeout")),
      is_store_(options.store),
      sessions_(peer_timeout_, context_),
      peers_(context_),
      admission_(options),
      offers_(to_duration(options.max_lease, "max_lease"), context_),
      pulls_(options, admission_, peers_, context_),
      pushes_(to_duration(options.max_lease, "max_lease"), offers_, peers_, context_),
      remote_cancels_(peers_, context_),
      watches_(peer_timeout_, peers_, context_),
      shelf_(admission_, watches_, context_),
      deliveries_(to_duration(options.delivery_ttl, "delivery_ttl"), options.store, shelf_, pulls_, watches_,
                  context_),
      regions_(context_),
      writes_(offers_, peers_, context_),
      raw_requests_(to_duration(options.max_lease, "max_lease"), regions_, offers_, pulls_, context_) {}

std::optional<Action> Engine::next_action() {
  if (context_.performed == context_.actions.size()) {
    context_.performed = 0;
    context_.actions.clear();
    if (context_.actions.capacity() > kUsualActions) context_.actions.shrink_to_fit();
    settle();
  }
  std::optional<Action> action;
  if (context_.actions.empty()) return action;
  action = std::move(context_.actions[context_.performed++]);
  if (const auto* finish = std::get_if<Finish>(&*action); finish != nullptr && is_corrupt(finish->outcome)) {
    shelf_.distrust(finish->op);
  }
  if (const auto* forget = std::get_if<Forget>(&*action)) {
    tags_.remove(forget->op);
    context_.room_deadlines.clear(forget->op);
    reservations_.erase(forget->op);
    regions_.release(forget->op);
    shelf_.release(forget->op);
  }
  return action;
}

Time Engine::next_deadline() const {
  return std::min({sessions_.next_deadline(), peers_.next_deadline(), admission_.next_review(),
                   context_.room_deadlines.next(), offers_.next_deadline(), pulls_.next_deadline(),
                   pushes_.next_deadline(), remote_cancels_.next_deadline(), watches_.next_deadline(),
                   deliveries_.next_deadline(), returns_.next_deadline(), regions_.next_deadline(),
                   writes_.next_deadline()});
}

void Engine::tick() {
  // Room comes from expiry before eviction; and a get that ran out of time for lack of room must say so.
  offers_.tick();
  deliveries_.tick();
  while (returns_.drop_expired()) {
  }
  settle_admission();
  pulls_.tick();
  pushes_.tick();
  writes_.tick();
  regions_.tick();
  remote_cancels_.tick();
  watches_.tick();
  peers_.tick();
  while (const auto silent = sessions_.tick()) {
    const std::string limit = format_duration(peer_timeout_);
    end_session(*silent, make_error(Code::kPeerLost, "the peer was silent for ", limit, " (peer_timeout)"),
                make_error(Code::kExpired, "the peer ended the session after ", limit,
                           " without word from this node"));
  }
}

void Engine::reserve(OpId op, const Reservation& request) {
  check_room();
  admission_.request(op, {request.use, request.bytes, request.tag.key, request.replaces});
  reservations_.try_emplace(op, request.use, request.deadline);
  context_.room_deadlines.set(op, request.deadline);
  if (request.use == Use::kOffer) tags_.add(op, request.tag);
}

void Engine::put(OpId op, Offers::Offer offer, OpId draft) {
  publish(op, offer.tag, draft);
  if (offer.copy.length > 0) admission_.set_offered(offer.copy, op);
  offers_.put(op, std::move(offer));
}

void Engine::push(OpId op, Offers::Offer offer, Pushes::Request request, OpId draft) {
  publish(op, offer.tag, draft);
  pushes_.push(op, std::move(offer), std::move(request));
}

void Engine::get(OpId op, Pulls::Request request, const std::string& content, const Manifest* out) {
  check_room();
  tags_.add(op, request.tag);
  if (returns_.first(request.tag.key) != nullptr) {
    Receipt asked{request.address, request.tag, content, request.select};
    const Returns::Item* returned = returned_for(asked, out);
    if (returned != nullptr && peers_.is_connected(request.address)) {
      pulls_.adopt(op, request.timeout);
      return returns_.hand(*returned, op);
    }
    if (returned != nullptr) {
      retries_[request.address].push_back({op, std::move(asked), out ? std::optional(*out) : std::nullopt});
    }
  }
  pulls_.get(op, std::move(request));
}

const Returns::Item* Engine::returned_for(const Receipt& asked, const Manifest* out) const {
  const std::uint64_t there = incarnation_at(asked.address);
  return returns_.first(asked.tag.key, [&](const Receipt& receipt) {
    return serves(receipt, asked, out) && (there == 0 || there == receipt.incarnation);
  });
}

void Engine::serve_after_dial(const std::string& address, std::set<OpId>& users) {
  const auto waiting = retries_.extract(address);
  if (!waiting) return;
  for (const auto& [op, asked, out] : waiting.mapped()) {
    if (serve_waiting(op, asked, out ? &*out : nullptr)) users.erase(op);
  }
}

void Engine::give_back(Returns::Item item) {
  if (item.receipt->address.empty()) return deliveries_.give_back(std::move(item));
  closing_ ? context_.finish(item.op, std::nullopt) : returns_.add(std::move(item));
}

bool Engine::serve_waiting(OpId op, const Receipt& asked, const Manifest* out) {
  const Returns::Item* returned = returned_for(asked, out);
  if (returned == nullptr || !pulls_.adopt_unanswered(op)) return false;
  returns_.hand(*returned, op);
  return true;
}

void Engine::take(OpId op, Takes::Take take) {
  check_room();
  tags_.add(op, {take.key});
  deliveries_.take(op, std::move(take));
}

bool Engine::lookup(OpId op, const std::string& content) {
  check_open();
  const auto found = shelf_.find_full(content);
  if (!found) return false;
  shelf_.hold(*found);
  pulls_.adopt(op);
  const Shelf::Parcel& parcel = shelf_.at(*found);
  context_.emit(Hand{op, *found, parcel.slot, parcel.manifest, parcel.manifest->metadata, true});
  return true;
}

void Engine::cancel_at(OpId op, const std::vector<std::string>& addresses, Filter filter, Duration timeout) {
  check_open();
  remote_cancels_.start(op, addresses, std::move(filter),
                        timeout == Duration::zero() ? peer_timeout_ : timeout);
}

void Engine::watch(OpId op, const std::vector<std::string>& addresses) {
  check_open();
  if (addresses.empty()) return watches_.watch_here(op, deliveries_.ready());
  watches_.watch(op, addresses);
}

bool Engine::cancel(OpId op, const Error& why) {
  if (pulls_.contains(op)) return pulls_.fail(op, why);
  if (writes_.contains(op)) return writes_.fail(op, why);
  if (pushes_.contains(op)) {
    pushes_.fail(op, why);
  } else if (deliveries_.takes().contains(op)) {
    deliveries_.fail_take(op, why);
  } else if (remote_cancels_.contains(op)) {
    remote_cancels_.finish(op, why);
  } else if (watches_.contains(op)) {
    watches_.stop(op, why);
  } else if (admission_.withdraw(op)) {
    context_.finish(op, why);
  } else if (!drop_draft(op)) {
    return offers_.withdraw(op, why);
  }
  return true;
}

Engine::Cancelled Engine::cancel(const Filter& filter, const Error& why) {
  Cancelled cancelled{find(filter), deliveries_.cancel(filter, why)};
  for (const OpId op : cancelled.ops) cancel(op, why);
  returns_.drop(filter);
  return cancelled;
}

void Engine::drain() {
  if (!std::exchange(closing_, true)) warn_of_losses();
  returns_.drop({});
  for (const OpId op : keys_of(reservations_)) cancel(op, node_closed());
  offers_.retire_all(node_closed());
  pulls_.fail_waiting(node_closed());
  deliveries_.drain(node_closed());
  raw_requests_.drain();
}

void Engine::warn_of_losses() {
  if (const std::vector<std::string> keys = offers_.unread(); !keys.empty()) {
    context_.emit(Warn{
        cat("The node is closing with ", keys.size(),
            " unread offer(s), which no reader can get from now on: ", name_some(keys),
            ". Wait for each put's result() before the node closes or the process exits, or cancel it")});
  }
  std::vector<std::string> keys;
  for (const Event& ready : deliveries_.ready()) {
    if (!is_store_ || ready.content.empty()) keys.push_back(ready.key);
  }
  if (keys.empty()) return;
  std::ranges::sort(keys);
  context_.emit(Warn{cat(
      "The node is closing with ", keys.size(), " pushed item(s) that nobody has taken: ", name_some(keys),
      ". Their senders were told of success; take or cancel each before the node closes")});
}

void Engine::abort() {
  drain();
  const Error gone(Code::kPeerLost, "the peer closed its node");
  for (const OpId op : find({})) cancel(op, node_closed());
  for (const OpId op : remote_cancels_.all()) cancel(op, node_closed());
  watches_.stop_all(node_closed());
  while (const auto session = sessions_.any()) end_session(*session, node_closed(), gone);
  deliveries_.abort(gone);
  shelf_.clear();
}

void Engine::check_open() const {
  if (closing_) fail(Code::kUnavailable, "the node is closed");
}

void Engine::check_room() const {
  check_open();
  if (tags_.size() >= kMaxOperations) {
    fail(Code::kUnavailable, "the node has ", tags_.size(), " operations under way; the limit is ",
         kMaxOperations, ", so wait for some or cancel them");
  }
}

void Engine::report(Stats& stats) const {
  admission_.report(stats, context_.now);
  shelf_.report(stats);
  stats.offers = offers_.size() - pushes_.size() - writes_.size();
  stats.pushes = pushes_.size() + writes_.size();
  stats.leases = offers_.leases();
  stats.waiting_readers = offers_.waiting_readers();
  stats.gets = pulls_.size();
  stats.deliveries = deliveries_.size();
  stats.takes = deliveries_.takes().size();
  stats.sessions = sessions_.size();
}

void Engine::publish(OpId op, const Tag& tag, OpId draft) {
  draft == 0 ? check_room() : check_open();
  if (draft != 0 && !drop_draft(draft)) fail(Code::kCancelled, "cancelled while it was being copied");
  tags_.add(op, tag);
}

bool Engine::drop_draft(OpId draft) {
  if (drafts_.erase(draft) == 0) return false;
  tags_.remove(draft);
  return true;
}

void Engine::settle() {
  do {
    for (const Pulls::Ended& ended : pulls_.take_ended()) {
      if (!raw_requests_.on_pull_ended(ended.op, ended.outcome)) deliveries_.on_pull_ended(ended);
    }
    settle_admission();
  } while (deliveries_.step([this](OpId parcel) {
    return admission_.shortage(parcel, offers_.lent_bytes());
  }) || pulls_.has_ended());
}

void Engine::settle_admission() {
  for (;;) {
    while (const auto decision = admission_.decide(offers_.lent_bytes(), context_.now)) carry_out(*decision);
    const auto late = context_.room_deadlines.pop(context_.now);
    if (!late) return;
    if (admission_.is_waiting(*late)) cancel(*late, admission_.shortage(*late, offers_.lent_bytes()));
  }
}

void Engine::carry_out(const Admission::Decision& decision) {
  const OpId op = decision.id;
  for (const OpId parcel : decision.evicted) shelf_.on_evicted(parcel);
  if (decision.replaced != 0) {
    if (offers_.is_open(decision.replaced)) offers_.supersede(std::string(offers_.key_of(decision.replaced)));
    context_.room_deadlines.set(op, std::max(reservations_.at(op).second, context_.now + kFenceTimeout));
  } else if (shelf_.contains(op)) {
    shelf_.on_room(op, decision.slot);
    deliveries_.on_room(op);
  } else {
    context_.room_deadlines.clear(op);
    context_.emit(Reserved{op, decision.slot});
    const auto reservation = reservations_.extract(op);
    if (!reservation) pulls_.on_room(op);
    if (reservation && reservation.mapped().first == Use::kOffer) drafts_.insert(op);
  }
}

}  // namespace towline::protocol
