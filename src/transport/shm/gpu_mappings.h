#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include "wire/messages.h"

namespace towline {

/// Lets neighbours map a GPU's memory. Waits for the driver, and throws kUnavailable.
std::shared_ptr<Export> export_gpu_memory(Range addresses, int device);

/// A neighbour's GPU memory, mapped here through CUDA IPC. Mapping takes milliseconds, so a mapping is kept
/// until the neighbour retires it or is lost. Not thread-safe, and no call waits for the driver.
class GpuMappings {
 public:
  /// Gives the grant's memory as `device` sees it, and maps it if need be. Any thread may call it, and it
  /// throws kUnavailable if the memory cannot be mapped.
  using Source = std::function<const Layout&()>;

  /// Empty if mapping that memory has just failed, or its exports are of another kind. Throws kRefused if the
  /// grant is out of bounds.
  Source source(const wire::Grant& grant, int device);
  void retire(std::uint64_t region);

 private:
  class Mapping;
  struct Granted;

  std::map<std::pair<std::uint64_t, int>, std::shared_ptr<Mapping>> by_region_;
  /// The mappings that are being closed.
  std::shared_ptr<std::atomic<int>> closing_ = std::make_shared<std::atomic<int>>();
};

}  // namespace towline
