#include "protocol/admission.h"

#include <algorithm>

#include "base/safeguard.h"
#include "memory/tensor.h"

namespace towline::protocol {
namespace {

// How long a slot stays transient while none like it is freed. That doubles as requests go on waiting, so
// that slots which are held for seconds do not starve a large request either.
Duration patience_after(Duration waited) {
  constexpr Duration kLongest = std::chrono::seconds(8);
  Duration patience = std::chrono::seconds(1);
  while (patience < kLongest && 4 * patience <= waited) patience *= 2;
  return patience;
}

std::string_view way_around_the_pool(Use use) {
  if (use == Use::kReceived) return "pass out= (a take must then start before the push)";
  return use == Use::kOffer ? "send with copy=False" : "use memory of your own";
}

}  // namespace

Admission::Admission(const Options& options)
    : space_(options),
      lasting_(options.pool),
      offer_limit_(Allocator::rounded(static_cast<std::uint64_t>(static_cast<double>(lasting_.capacity()) *
                                                                 (1 - options.receive_share)))) {}

void Admission::request(Id id, Request request) {
  if (request.bytes > lasting_.capacity()) {
    fail(Code::kPoolFull, Reason::kTooLarge, format_size(request.bytes), " is larger than the whole pool of ",
         format_size(lasting_.capacity()), hint("raise pool, or ", way_around_the_pool(request.use)));
  }
  if (request.use == Use::kOffer && request.bytes > offer_limit_) {
    fail(Code::kPoolFull, Reason::kTooLarge, format_size(request.bytes), " is more than the ",
         format_size(offer_limit_), " of the pool that offers may fill",
         hint("raise pool, lower receive_share, or ", way_around_the_pool(request.use)));
  }
  Entry& entry = entries_.emplace(id, Entry{id, std::move(request), ++last_turn_}).first->second;
  side_of(entry).queue.push(entry.turn, &entry, entry.request.bytes);
  ++waiting_;
  if (!entry.request.is_put) return;
  puts_.emplace(std::pair<std::string_view, std::uint64_t>(entry.request.key, entry.turn), &entry);
  match_put(entry.request.key);
}

std::optional<Admission::Decision> Admission::decide_next(std::uint64_t lent, Time now) {
  while (!inherited_.empty()) {
    Entry& heir = *inherited_.back();
    inherited_.pop_back();
    if (heir.state == State::kInheriting) return grant(heir, {heir.id}, now);
    free(Slot(heir.slot));
  }
  if (waiting_ == 0) return std::nullopt;

  const Time ageing = age_slots(now);
  const std::uint64_t offered = copied_ + lent;
  Entry* next = first_in_line(sides_[0], 0);
  Entry* sender = first_in_line(sides_[1], offered - std::min(offered, sides_[1].transient_bytes));
  review_ = next != nullptr || sender != nullptr ? ageing : kNever;
  if (sender != nullptr && is_within_share(*sender, offered) &&
      (next == nullptr || sender->turn < next->turn)) {
    next = sender;
  }
  if (next == nullptr) return std::nullopt;

  // While a put copies, it may pass the share by the offer that it is about to replace.
  if (space_.pinned().fits(next->request.bytes, space_.most_extents())) {
    Decision decision{next->id};
    dequeue(*next);
    allocate(*next, decision);
    return grant(*next, std::move(decision), now);
  }
  if (next->predecessor == nullptr) return std::nullopt;
  space_.free(next->predecessor->slot);
  if (space_.pinned().fits(next->request.bytes, space_.most_extents())) return replace(*next);
  space_.claim(next->predecessor->slot);
  return std::nullopt;
}

// Returns when the next slot will have become lasting.
Time Admission::age_slots(Time now) {
  const bool is_new_wait = waiting_since_ == kNever;
  if (is_new_wait) waiting_since_ = now;
  const Duration patience = patience_after(now - waiting_since_);
  Time next = kNever;
  for (Side& side : sides_) {
    if (std::exchange(side.has_released, false)) side.last_release = now;
    if (is_new_wait) side.last_release = {};
    while (!side.transient.empty() && !TOWLINE_WITHOUT(ageing_of_slots)) {
      const Time due = std::max(side.transient.front()->since, side.last_release) + patience;
      if (due > now) {
        next = std::min(next, due);
        break;
      }
      set_state(*side.transient.front(), State::kLasting);
    }
  }
  return next;
}

// `offered` is what offers will fill once the transient slots are gone.
Admission::Entry* Admission::first_in_line(Side& side, std::uint64_t offered) {
  const std::uint64_t share = offered == 0 ? kMaxBytes : offer_limit_ - std::min(offer_limit_, offered);
  Entry* entry = side.queue.first(std::min(share, lasting_.free_bytes()), 0);
  while (entry != nullptr && !(is_within_share(*entry, offered) && would_fit(*entry))) {
    entry = side.queue.first(std::min(share, lasting_.room(space_.most_extents())), entry->turn + 1);
  }
  side.first = entry != nullptr ? entry->id : 0;
  return entry;
}

// A tensor may never be offered, so it is held back only while offers exist.
bool Admission::is_within_share(const Entry& entry, std::uint64_t offered) const {
  if (entry.predecessor != nullptr) offered -= std::min(offered, entry.predecessor->slot.length);
  return entry.request.use == Use::kReceived || offered == 0 || offered + entry.request.bytes <= offer_limit_;
}

// Beside the lasting slots, of which its predecessor is one.
bool Admission::would_fit(const Entry& entry) {
  const Slot leaving = entry.predecessor != nullptr ? entry.predecessor->slot : Slot{};
  lasting_.free(leaving);
  const bool fits = lasting_.fits(entry.request.bytes, space_.most_extents(leaving));
  lasting_.claim(leaving);
  return fits;
}

void Admission::allocate(Entry& entry, Decision& decision) {
  std::vector<PoolSpace::Victim> victims;
  entry.slot = space_.allocate(entry.request.bytes, victims);
  entry.slot.id = entry.id;
  if (entry.request.use == Use::kOffer) copied_ += entry.slot.length;
  for (const auto& [item, slot] : victims) {
    decision.evicted.push_back(item);
    entries_.erase(slot.id);
  }
}

// A program's own tensors tend to stay, so only those that pass a waiting request count as transient.
Admission::Decision Admission::grant(Entry& entry, Decision decision, Time now) {
  end_wait();
  entry.since = now;
  const bool lasts = entry.state == State::kInheriting ||
                     (entry.request.use == Use::kTensor && waiting_ == 0) ||
                     TOWLINE_WITHOUT(holding_room_for_a_large_request);
  set_state(entry, lasts ? State::kLasting : State::kTransient);
  decision.slot = entry.slot;
  return decision;
}

// The predecessor's slot is free at first. Then both stay claimed, though they overlap, until it is freed.
Admission::Decision Admission::replace(Entry& put) {
  Entry& old = *put.predecessor;
  Decision decision{put.id, {}, old.offer};
  unlist_offer(old);
  dequeue(put);
  allocate(put, decision);
  space_.claim(old.slot);
  lasting_.claim(put.slot);
  copied_ -= old.slot.length;
  old.heir = &put;
  put.state = State::kInheriting;
  return decision;
}

bool Admission::is_waiting(Id id) const {
  const auto found = entries_.find(id);
  return found != entries_.end() && found->second.state <= State::kInheriting;
}

bool Admission::withdraw(Id id) {
  if (waiting_ == 0 || !is_waiting(id)) return false;
  Entry& entry = entries_.at(id);
  end_wait();
  if (entry.state == State::kInheriting) {
    entry.state = State::kAbandoned;
  } else {
    dequeue(entry);
    entries_.erase(id);
  }
  return true;
}

void Admission::dequeue(Entry& entry) {
  side_of(entry).queue.erase(entry.turn);
  if (entry.request.is_put && puts_.erase({entry.request.key, entry.turn}) > 0) match_put(entry.request.key);
}

void Admission::end_wait() {
  if (--waiting_ == 0) waiting_since_ = review_ = kNever;
}

void Admission::free(const Slot& slot) {
  Entry& entry = entries_.at(slot.id);
  side_of(entry).has_released |= !entry.was_cached;
  if (entry.state == State::kAbandoned) lasting_.free(slot);
  set_state(entry, State::kEvictable);
  space_.free(slot);
  if (entry.request.is_put) unlist_offer(entry);
  if (Entry* heir = entry.heir) {
    space_.reclaim(heir->slot);
    lasting_.claim(heir->slot);
    inherited_.push_back(heir);
  } else if (entry.request.use == Use::kOffer) {
    copied_ -= slot.length;
  }
  entries_.erase(entries_.find(slot.id));
}

void Admission::set_evictable(const Slot& slot, Id item) {
  Entry& entry = entries_.at(slot.id);
  side_of(entry).has_released |= !std::exchange(entry.was_cached, true);
  set_state(entry, State::kEvictable);
  space_.set_evictable(slot, item);
}

void Admission::pin(const Slot& slot) {
  space_.pin(slot);
  set_state(entries_.at(slot.id), State::kLasting);
}

void Admission::set_state(Entry& entry, State state) {
  Side& side = side_of(entry);
  const State before = std::exchange(entry.state, state);
  if (before == State::kLasting) lasting_.free(entry.slot);
  if (state == State::kLasting) lasting_.claim(entry.slot);
  if (before == State::kTransient) {
    side.transient.erase(entry.among_transient);
    side.transient_bytes -= entry.slot.length;
  } else if (state == State::kTransient) {
    entry.among_transient = side.transient.insert(side.transient.end(), &entry);
    side.transient_bytes += entry.slot.length;
  }
  if (state == State::kEvictable) {
    largest_first_.erase({entry.slot.length, entry.id});
  } else {
    largest_first_.emplace(entry.slot.length, entry.id);
  }
}

void Admission::set_offered(const Slot& slot, Id offer) {
  Entry& entry = entries_.at(slot.id);
  const std::pair<std::string_view, std::uint64_t> name(entry.request.key, 0);
  entry.offer = offer;
  puts_.erase(name);
  puts_.emplace(name, &entry);
  match_put(name.first);
}

void Admission::unlist_offer(Entry& offer) {
  const auto listed = puts_.find({offer.request.key, 0});
  if (listed == puts_.end() || listed->second != &offer) return;
  puts_.erase(listed);
  match_put(offer.request.key);
}

// The first put that waits for a key needs only what the key's offer does not have.
void Admission::match_put(std::string_view key) {
  auto next = puts_.lower_bound({key, 0});
  const auto has_key = [&] { return next != puts_.end() && next->first.first == key; };
  Entry* offer = has_key() && next->first.second == 0 ? (next++)->second : nullptr;
  if (!has_key()) return;
  Entry& put = *next->second;
  put.predecessor = offer;
  if (offer != nullptr && offer->state == State::kTransient) set_state(*offer, State::kLasting);
  const std::uint64_t bytes = put.request.bytes;
  side_of(put).queue.resize(put.turn, bytes - (offer != nullptr ? std::min(bytes, offer->slot.length) : 0));
}

Error Admission::shortage(Id id, std::uint64_t lent) const {
  const Entry& entry = entries_.at(id);
  const Allocator& pinned = space_.pinned();
  const std::uint64_t bytes = entry.request.bytes;
  std::string why;
  if (entry.state == State::kInheriting) {
    why = "the offer that it replaces is still being read; ";
  } else if (!is_within_share(entry, copied_ + lent)) {
    why = cat("offers may fill only ", format_size(offer_limit_), " (see receive_share); ");
  } else if (bytes <= pinned.free_bytes() && !pinned.fits(bytes, space_.most_extents())) {
    why = cat("it must lie in at most ", space_.most_extents(), " piece(s); ");
  }
  for (const Side& side : sides_) {
    if (!why.empty() || bytes > pinned.free_bytes()) break;
    const auto ahead = entries_.find(side.first);
    if (ahead == entries_.end() || ahead->second.turn >= entry.turn) continue;
    if (entry.request.use == Use::kReceived && !is_within_share(ahead->second, copied_ + lent)) continue;
    const Request& other = ahead->second.request;
    why = cat(other.key.empty() ? "a call of empty()" : quote(other.key), " (", format_size(other.bytes),
              ") waits ahead of it, for room that is about to be freed; ");
  }

  constexpr std::size_t kNamed = 4;
  std::string held;
  for (const auto& [its_id, holder] : holders(kNamed, {})) {
    add_to_list(held, cat(holder.key.empty() ? "a tensor from empty()" : holder.use + ' ' + quote(holder.key),
                          " (", format_size(holder.bytes), ")"));
  }
  if (largest_first_.size() > kNamed) held += cat(" and ", largest_first_.size() - kNamed, " more");
  return make_error(Code::kPoolFull, Reason::kNoRoom, "the pool had no room for ", format_size(bytes),
                    " by the deadline: ", why, format_size(pinned.free_bytes()), " of ",
                    format_size(pinned.capacity()), " is free, the largest gap is ",
                    format_size(pinned.largest_gap()), "; held by ", held.empty() ? "nothing" : held,
                    hint("free some of that, raise pool, or ", way_around_the_pool(entry.request.use)));
}

std::vector<std::pair<Admission::Id, HolderStats>> Admission::holders(std::size_t most, Time now) const {
  std::vector<std::pair<Id, HolderStats>> found;
  for (auto next = largest_first_.begin(); next != largest_first_.end() && found.size() < most; ++next) {
    const Entry& holder = entries_.at(next->second);
    const Request& request = holder.request;
    const char* own = request.key.empty() ? "tensor" : "kept";
    const char* others = request.use == Use::kOffer ? "offer" : "received";
    found.emplace_back(holder.id, HolderStats{request.use == Use::kTensor ? own : others, request.key,
                                              holder.slot.length, Seconds(now - holder.since).count()});
  }
  return found;
}

void Admission::report(Stats& stats) const {
  stats.pool_bytes = space_.pinned().capacity();
  stats.pool_bytes_used = stats.pool_bytes - space_.pinned().free_bytes();
  stats.pool_largest_gap = space_.pinned().room(space_.most_extents());
  stats.pool_waiters = waiting_;
  stats.cache_bytes = space_.evictable_bytes();
  stats.cache_items = space_.evictable_slots();
}

}  // namespace towline::protocol
