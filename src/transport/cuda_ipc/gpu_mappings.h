#pragma once

#include <map>
#include <memory>

#include "memory/cuda/mirror.h"
#include "wire/parts.h"

namespace towline {

/// This process's mirrors of a neighbour's GPU memory. Mapping takes milliseconds, so one is kept until the
/// neighbour retires it or is lost. Not thread-safe, and no call waits for the driver.
class GpuMappings {
 public:
  /// It may have nothing mapped yet.
  const std::shared_ptr<cuda::Mirror>& mirror(const wire::RemoteRegion& region, int device);
  /// Returns what expires once the last transfer has let go of them, and they are closed.
  std::vector<std::weak_ptr<const void>> retire(std::uint64_t region);

 private:
  std::map<std::pair<std::uint64_t, int>, std::shared_ptr<cuda::Mirror>> by_region_;
};

}  // namespace towline
