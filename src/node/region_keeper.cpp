#include "node/region_keeper.h"

#include "base/safeguard.h"
#include "memory/cuda/buffers.h"

namespace towline {
namespace {

// Memory that is registered also stays mapped while it is idle.
bool has_its_buffers(const MemoryRegion& region) {
  if (!region.is_callers_gpu_memory()) return true;
  const auto keep = [](const cuda::Buffer& buffer) {
    if (buffer.kind == cuda::Buffer::Kind::kMapped) cuda::holder_of(buffer);
    return cuda::is_current(buffer);
  };
  return region.buffers && std::ranges::all_of(*region.buffers, keep);
}

// Registering is slow, so all that is stale goes first.
void check_regions(std::vector<MemoryRegion>& regions, Registrar& registrar,
                   const RegionKeeper::Renew& renew) {
  registrar.prove_again();
  std::erase_if(regions, [&](const MemoryRegion& region) {
    const bool is_mapped = has_its_buffers(region);
    if (is_mapped && region.nics == registrar.nics()) return true;
    MemoryRegion bare = region.outline();
    bare.buffers = nullptr;
    return (is_mapped || region.buffers) && !renew(bare);
  });
  for (MemoryRegion& region : regions) {
    bool is_exported = false;
    attempt([&] { is_exported = registrar.export_region(region); });
    if (is_exported && !renew(region)) return;
  }
}

}  // namespace

void RegionKeeper::tick(Time now) {
  if (now < next_deadline()) return;
  next_ = now + cuda::kWatchPeriod;
  if (!checking_.expired() || TOWLINE_WITHOUT(renewing_exports)) return;
  const auto regions = std::make_shared<std::vector<MemoryRegion>>(regions_.outlines(!checks_all_));
  pool_->run(ThreadPool::kThisNode, [regions, registrar = registrar_, renew = renew_] {
    attempt([&] { check_regions(*regions, *registrar, renew); });
  });
  checking_ = regions;
  checks_all_ = false;
}

}  // namespace towline
