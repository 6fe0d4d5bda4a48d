#include "transport/cuda_ipc/gpu_trouble.h"

#include <algorithm>

namespace towline {
namespace {

constexpr Duration kLeastGpuPenalty = std::chrono::seconds(1);
constexpr Duration kMostGpuPenalty = std::chrono::minutes(5);

}  // namespace

void GpuTrouble::note(Reach way, const Error& why) {
  std::unique_lock lock(mutex_);
  Way& own = ways_.at(static_cast<std::size_t>(way));
  if (Clock::now() < own.retry_at) return;
  const bool is_news = own.problem.empty() && std::ranges::count(ways_, why.what(), &Way::problem) == 0;
  own.problem = why.what();
  const bool is_repeated = Clock::now() - own.retry_at < kMostGpuPenalty;
  own.penalty = std::clamp(is_repeated ? 2 * own.penalty : Duration(), kLeastGpuPenalty, kMostGpuPenalty);
  // Room for a ring comes back within moments.
  own.retry_at = Clock::now() + (why.reason() == Reason::kNoRoom ? kLeastGpuPenalty : own.penalty);
  lock.unlock();
  if (is_news) warn_(way, why.what());
}

bool GpuTrouble::is_closed(Reach way) const {
  const std::lock_guard lock(mutex_);
  return Clock::now() < ways_.at(static_cast<std::size_t>(way)).retry_at;
}

std::string GpuTrouble::findings() const {
  const std::lock_guard lock(mutex_);
  const auto& [direct, staged] = ways_;
  if (!staged.problem.empty())
    return ". Some GPU memory has gone through a NIC or the host: " + staged.problem;
  return direct.problem.empty() ? "" : ". Some GPU memory was copied once more on its GPU: " + direct.problem;
}

}  // namespace towline
