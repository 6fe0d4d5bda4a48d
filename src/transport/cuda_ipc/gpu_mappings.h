#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "memory/cuda/mirror.h"
#include "wire/parts.h"

namespace towline {

/// Why a neighbour's GPU memory has had to take a slower route. Thread-safe.
class GpuTrouble {
 public:
  using Warn = std::function<void(Reach closed, const std::string& cause)>;

  explicit GpuTrouble(Warn warn) : warn_(std::move(warn)) {}

  /// Leaves that way alone for a while, and longer each time. `way` is direct or staged. Each cause is logged
  /// once.
  void note(Reach way, const Error& why);
  bool is_closed(Reach way) const;
  /// For the statistics; empty if there was none.
  std::string findings() const;

 private:
  struct Way {
    std::string problem;
    Duration penalty{};
    Time retry_at{};
  };

  const Warn warn_;
  mutable std::mutex mutex_;
  std::array<Way, 2> ways_;
};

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
