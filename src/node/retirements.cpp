#include "node/retirements.h"

#include "base/safeguard.h"
#include "memory/cuda/buffers.h"

namespace towline {
namespace {

constexpr Duration kUnmappingPeriod = std::chrono::milliseconds(1);

}  // namespace

void Retirements::note_granted(SessionId session, const ExportSet& exports) {
  for (const auto& one : exports) {
    if (!one->is_mapped()) continue;
    granted_.try_emplace(one->id, Granted{one, one->addresses, one->kind})
        .first->second.sessions.insert(session);
    look_again_by(one->is_retired ? Time() : Clock::now() + cuda::kWatchPeriod);
  }
}

void Retirements::announce(Time now) {
  for (auto at = granted_.begin(); at != granted_.end();) {
    const auto& [region, granted] = *at;
    const std::shared_ptr<const Export> alive = granted.exported.lock();
    const bool is_retired = (!alive || alive->is_retired) && !TOWLINE_WITHOUT(retiring_mappings);
    for (const SessionId session : is_retired ? granted.sessions : std::set<SessionId>()) {
      awaited_.push_back({session, region, granted.addresses, granted.kind, now + kPatience});
      send_(session, wire::Retire{region});
      look_again_by(now + kPatience);
    }
    at = is_retired || granted.sessions.empty() ? granted_.erase(at) : std::next(at);
  }
}

bool Retirements::is_awaited(Range addresses) const {
  return std::ranges::any_of(
      awaited_, [&](const Awaited& one) { return overlap_of(one.addresses, addresses).length > 0; });
}

bool Retirements::await(Range addresses, std::function<void()> then) {
  if (!is_awaited(addresses) || TOWLINE_WITHOUT(waiting_for_mappers)) return false;
  waiters_.emplace_back(addresses, std::move(then));
  return true;
}

void Retirements::on_retired(SessionId session, std::uint64_t region) {
  const auto found = std::ranges::find_if(
      awaited_, [&](const Awaited& one) { return one.session == session && one.region == region; });
  if (found != awaited_.end()) awaited_.erase(found);
  if (!waiters_.empty()) look_again_by(Time());
}

void Retirements::answer(SessionId session, std::uint64_t region,
                         std::vector<std::weak_ptr<const void>> mappings, Time now) {
  if (mappings.empty()) return send_(session, wire::Retired{region});
  owed_.push_back({session, region, std::move(mappings), now + kPatience});
  look_again_by(now + kUnmappingPeriod);
}

void Retirements::end_session(SessionId session) {
  for (auto& [region, granted] : granted_) granted.sessions.erase(session);
  if (awaited_.remove_if([&](const Awaited& one) { return one.session == session; }) > 0)
    look_again_by(Time());
}

void Retirements::tick(Time now) {
  if (now < next_) return;
  next_ = now + (owed_.empty() ? cuda::kWatchPeriod : kUnmappingPeriod);
  announce(now);
  owed_.remove_if([&](const Owed& one) {
    const bool is_closed = std::ranges::all_of(one.mappings, &std::weak_ptr<const void>::expired);
    if (is_closed) send_(one.session, wire::Retired{one.region});
    return is_closed || now >= one.deadline;
  });
  awaited_.remove_if([&](const Awaited& one) {
    if (now >= one.deadline && one.kind == Export::Kind::kCudaIpc) {
      warn_(cat(
          "a reader has not unmapped the GPU memory at ", hex(one.addresses.offset), " in ",
          format_duration(kPatience),
          ". It may be frozen, or its GPU busy. Freeing that memory now may ruin the reader's CUDA context"));
    }
    return now >= one.deadline;
  });
  for (auto at = waiters_.begin(); at != waiters_.end();) {
    if (is_awaited(at->first)) {
      ++at;
      continue;
    }
    const std::function<void()> then = std::move(at->second);
    at = waiters_.erase(at);
    then();
  }
  if (granted_.empty() && awaited_.empty() && owed_.empty()) next_ = kNever;
}

}  // namespace towline
