#include "transport/cuda_ipc/gpu_mappings.h"

namespace towline {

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
