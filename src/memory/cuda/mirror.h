#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "memory/cuda/driver.h"
#include "memory/range_map.h"

namespace towline::cuda {

/// What to add to an address, to get that of the same byte in a mirror.
using Shifts = RangeMap<std::uint64_t>;

/// Towline's own mapping of GPU memory that lies at `original`, in this process or in a neighbour. It keeps
/// the pages of driver-mapped memory, so a kernel cannot fault on it. Any thread may use it. Unmapping may
/// wait for the whole GPU, so the destructor leaves that to another thread.
class Mirror {
 public:
  Mirror(int device, Range original);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  /// These two do nothing for memory that it has. They may wait for the GPU, and throw kUnavailable.
  void map(Range addresses, const Pages& pages, bool writable);
  /// Maps all of `original`, which lies in the allocation of that handle.
  void open(const IpcHandle& allocation);

  Range original() const { return original_; }
  /// Of the parts that are mapped.
  std::shared_ptr<const Shifts> shifts() const;
  bool has(Range addresses) const;
  /// Expires once all is unmapped again.
  std::weak_ptr<const void> lifetime() const { return memory_; }

 private:
  struct Memory;

  void note(Range addresses, std::uint64_t shift);

  const int device_;
  const Range original_;
  std::mutex mapping_;
  std::shared_ptr<Memory> memory_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Shifts> shifts_ = std::make_shared<Shifts>();
};

}  // namespace towline::cuda
