#include "transport/transfer.h"

#include <algorithm>

#include "base/safeguard.h"

namespace towline {

Transfer::Transfer(Layout destination, OnEnd on_end, std::shared_ptr<const Permit> permit, Time deadline,
                   Waiter waiter)
    : destination_(std::move(destination)),
      on_end_(std::move(on_end)),
      gate_([this] { report(); }, std::move(permit)),
      deadline_(deadline),
      waiter_(std::move(waiter)) {}

std::optional<Range> Transfer::claim(std::uint64_t most) {
  for (std::uint64_t offset = claimed_; !gate_.is_closed() && offset < ready_;) {
    const Range chunk{offset, std::min(most, ready_ - offset)};
    if (claimed_.compare_exchange_weak(offset, chunk.end())) return chunk;
  }
  return std::nullopt;
}

std::uint64_t Transfer::unclaimed() const {
  const std::uint64_t claimed = claimed_;
  return gate_.is_closed() ? 0 : ready_ - claimed;
}

// Without memory for a chunk, the observer hears of nothing further before the end.
void Transfer::tell_progress(Range chunk) {
  if (!on_progress_) return;
  std::unique_lock lock(mutex_);
  if (chunk.offset != gapless_ && !TOWLINE_WITHOUT(relaying_up_to_a_gap))
    return void(attempt([&] { ahead_.emplace(chunk.offset, chunk.end()); }));
  gapless_ = chunk.end();
  while (const auto next = ahead_.extract(gapless_)) gapless_ = next.mapped();
  const std::uint64_t bytes = gapless_;
  lock.unlock();
  on_progress_(bytes);
}

Transfer::BytesByRoute Transfer::bytes_by_route() const {
  BytesByRoute bytes{};
  std::uint64_t rest = destination_.size();
  for (std::size_t route = 0; route < bytes.size(); ++route)
    rest -= bytes.at(route) = std::min(counted_.at(route).load(), rest);
  bytes.at(static_cast<std::size_t>(route())) += rest;
  return bytes;
}

void Transfer::end(Outcome outcome) {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(ended_, true)) return;
    outcome_ = std::move(outcome);
  }
  if (gate_.close()) report();
}

void Transfer::report() {
  std::unique_lock lock(mutex_);
  if (std::exchange(reported_, true) && !TOWLINE_WITHOUT(single_report)) return;
  Outcome outcome = outcome_;
  if (!ended_)
    outcome = gate_.has_lapsed() ? permit_lapsed() : Error(Code::kCancelled, "the copy was stopped");
  lock.unlock();
  on_end_(outcome);
}

}  // namespace towline
