#include "transport/transfer.h"

#include <algorithm>

namespace towline {

Transfer::Transfer(Layout destination, OnEnd on_end, std::shared_ptr<const Permit> permit)
    : destination_(std::move(destination)),
      on_end_(std::move(on_end)),
      gate_([this] { report(); }, std::move(permit)) {}

std::optional<Range> Transfer::claim(std::uint64_t most) {
  if (unclaimed() == 0) return std::nullopt;
  const std::uint64_t offset = claimed_.fetch_add(most);
  if (offset >= destination_.size()) return std::nullopt;
  return Range{offset, std::min(most, destination_.size() - offset)};
}

std::uint64_t Transfer::unclaimed() const {
  return gate_.is_closed() ? 0 : destination_.size() - std::min(claimed_.load(), destination_.size());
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
  if (std::exchange(reported_, true)) return;
  Outcome outcome = outcome_;
  if (!ended_)
    outcome = gate_.has_lapsed() ? Permit::lapsed() : Error(Code::kCancelled, "the copy was stopped");
  lock.unlock();
  on_end_(outcome);
}

}  // namespace towline
