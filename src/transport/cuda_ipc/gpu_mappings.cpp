#include "transport/cuda_ipc/gpu_mappings.h"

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

const std::shared_ptr<cuda::Mirror>& GpuMappings::mirror(const wire::RemoteRegion& region, int device) {
  std::shared_ptr<cuda::Mirror>& known = by_region_[{region.id, device}];
  if (!known) known = std::make_shared<cuda::Mirror>(device, region.addresses);
  return known;
}

std::vector<std::weak_ptr<const void>> GpuMappings::retire(std::uint64_t region) {
  std::vector<std::weak_ptr<const void>> closing;
  for (auto at = by_region_.lower_bound({region, 0}); at != by_region_.end() && at->first.first == region;
       at = by_region_.erase(at)) {
    if (at->second) closing.push_back(at->second->lifetime());
  }
  return closing;
}

}  // namespace towline
