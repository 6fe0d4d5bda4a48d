#include "protocol/admission.h"

#include <algorithm>

namespace towline::protocol {

Admission::Admission(std::uint64_t capacity, double receive_share)
    : allocator_(capacity),
      offer_limit_(Allocator::rounded(
          static_cast<std::uint64_t>(static_cast<double>(allocator_.capacity()) * (1 - receive_share)))) {}

void Admission::request(OpId op, Request request) {
  const std::string_view cure = request.use == Use::kReceived ? "pass out="
                                : request.use == Use::kOffer  ? "put with copy=False"
                                                              : "use memory of your own";
  if (request.bytes > allocator_.capacity()) {
    fail(Code::kPoolFull, format_size(request.bytes), " is larger than the whole pool of ",
         format_size(allocator_.capacity()), "; raise pool, or ", cure);
  }
  if (request.use == Use::kOffer && request.bytes > offer_limit_) {
    fail(Code::kPoolFull, format_size(request.bytes), " is more than the ", format_size(offer_limit_),
         " of the pool that offers may fill; raise pool, lower receive_share, or ", cure);
  }
  deadlines_.set(op, request.deadline);
  queue_of(request.use).emplace(next_turn_, op);
  waiting_.emplace(op, Waiter{std::move(request), next_turn_++});
}

bool Admission::withdraw(OpId op) {
  const auto waiter = waiting_.extract(op);
  if (!waiter) return false;
  queue_of(waiter.mapped().request.use).erase(waiter.mapped().turn);
  deadlines_.clear(op);
  return true;
}

void Admission::free(std::uint64_t offset) {
  const Holder holder = std::move(holders_.extract(offset).mapped());
  if (holder.use == Use::kOffer) copied_ -= holder.slot.length;
  allocator_.free(holder.slot);
}

// A tensor may never be offered, so it is held back only while offers exist.
bool Admission::within_share(const Request& request, std::uint64_t lent) const {
  const std::uint64_t offered = copied_ + lent;
  return request.use == Use::kReceived || offered == 0 || offered + request.bytes <= offer_limit_;
}

std::optional<Admission::Decision> Admission::decide(std::uint64_t lent, Time now) {
  for (const Queue& queue : queues_) {
    if (queue.empty()) continue;
    const OpId op = queue.begin()->second;
    const Request& request = waiting_.at(op).request;
    if (const auto slot = within_share(request, lent) ? allocator_.allocate(request.bytes) : std::nullopt) {
      if (request.use == Use::kOffer) copied_ += slot->length;
      holders_.emplace(slot->offset, Holder{request.use, *slot, request.tag.key});
      Decision grant{op, *slot, request};
      withdraw(op);
      return grant;
    }
  }
  const auto late = deadlines_.pop(now);
  if (!late) return std::nullopt;
  const Request& request = waiting_.at(*late).request;
  Decision refusal{*late, shortage(request, lent), request};
  withdraw(*late);
  return refusal;
}

bool Admission::lacks_only(const Request& request, std::uint64_t released, std::uint64_t lent) const {
  if (within_share(request, lent) && request.bytes <= allocator_.largest_gap()) return false;
  return copied_ + lent + request.bytes <= offer_limit_ + released &&
         allocator_.used() + request.bytes <= allocator_.capacity() + released;
}

std::vector<OpId> Admission::senders(const Filter& filter) const {
  std::vector<OpId> found;
  for (const auto& [op, waiter] : waiting_) {
    if (waiter.request.use != Use::kReceived && filter.matches(waiter.request.tag)) found.push_back(op);
  }
  return found;
}

Error Admission::shortage(const Request& request, std::uint64_t lent) const {
  std::string why;
  if (!within_share(request, lent)) {
    why = cat("offers may fill only ", format_size(offer_limit_), " (see receive_share); ");
  } else if (request.bytes <= allocator_.largest_gap()) {
    why = "an earlier request waits ahead of it; ";
  }
  return make_error(Code::kPoolFull, "the pool had no room for ", format_size(request.bytes),
                    " by the deadline: ", why, format_size(allocator_.capacity() - allocator_.used()), " of ",
                    format_size(allocator_.capacity()), " is free, the largest gap is ",
                    format_size(allocator_.largest_gap()), "; held by ", holders());
}

std::string Admission::holders() const {
  constexpr std::size_t kNamed = 4;
  std::vector<const Holder*> largest;
  largest.reserve(holders_.size());
  for (const auto& [offset, holder] : holders_) largest.push_back(&holder);
  const std::size_t named = std::min(kNamed, largest.size());
  std::ranges::partial_sort(largest, largest.begin() + static_cast<std::ptrdiff_t>(named), std::greater(),
                            [](const Holder* holder) { return holder->slot.length; });
  std::string text;
  for (std::size_t index = 0; index < named; ++index) {
    const Holder& holder = *largest[index];
    text += cat(index == 0 ? "" : ", ",
                holder.use == Use::kTensor
                    ? "a tensor from empty()"
                    : (holder.use == Use::kOffer ? "offer " : "received ") + quote(holder.key),
                " (", format_size(holder.slot.length), ")");
  }
  if (largest.size() > named) text += cat(" and ", largest.size() - named, " more");
  return text.empty() ? "nothing" : text;
}

}  // namespace towline::protocol
