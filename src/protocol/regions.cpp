#include "protocol/regions.h"

#include "base/safeguard.h"

namespace towline::protocol {

std::vector<OpId> Regions::withdraw(OpId op, Range removed) {
  std::vector<OpId> stranded;
  for (const auto& [id, user] : users_) {
    if (table_.is_stranded(*user.layout, user.right, removed) && !TOWLINE_WITHOUT(waiting_for_region_users))
      stranded.push_back(id);
  }
  fences_.emplace(op, std::set(stranded.begin(), stranded.end()));
  timers_.set(op, context_.now + kFenceTimeout);
  if (stranded.empty()) end_fence(op, std::nullopt);
  return stranded;
}

void Regions::use(OpId op, std::shared_ptr<const Layout> layout, Right right, std::string_view whose) {
  if (!TOWLINE_WITHOUT(exposure_check)) table_.check_exposed(*layout, right, whose);
  users_.emplace(op, User{std::move(layout), right});
}

void Regions::release(OpId op) {
  if (users_.erase(op) == 0) return;
  for (const OpId fence : keys_of(fences_)) {
    std::set<OpId>& awaited = fences_.at(fence);
    if (awaited.erase(op) > 0 && awaited.empty()) end_fence(fence, std::nullopt);
  }
}

void Regions::tick() {
  while (const auto op = timers_.pop(context_.now)) {
    end_fence(*op, Error(Code::kUnfenced, "a thread is stuck in the region; do not free or reuse it"));
  }
}

void Regions::end_fence(OpId op, Outcome outcome) {
  fences_.erase(op);
  timers_.clear(op);
  context_.finish(op, std::move(outcome));
}

}  // namespace towline::protocol
