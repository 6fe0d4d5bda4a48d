// All that Towline asks of CUDA. The driver is loaded at run time, so one build serves every machine.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/error.h"
#include "base/fd.h"
#include "memory/cuda/buffer.h"
#include "memory/cuda/move.h"
#include "memory/layout.h"

namespace towline::cuda {

class CopyPlan;

/// The context has failed or is gone, and so none of its work will run any more.
struct Broken : Error {
  using Error::Error;
  explicit Broken(const Error& error) : Error(error) {}
};

/// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool has_fired() const = 0;
};

/// A private stream on one GPU, for one thread at a time. Its addresses are of this GPU or of pinned memory.
/// It lasts as long as the process.
class CopyStream {
 public:
  struct PlainCopy {
    std::uint64_t to;
    std::uint64_t from;
    std::uint64_t bytes;
  };

  virtual ~CopyStream() = default;
  /// Queues the kernel, which must have loaded, on a stream that is idle.
  virtual void launch(Launch launch, const CopyPlan& plan, unsigned blocks) = 0;
  /// Whether the last launch has left the stream. Throws if it has failed, after which it runs no more.
  virtual bool is_idle() = 0;
  virtual bool has_started() const = 0;
  /// True if the last launch will never touch its ends. Otherwise it may move only a part.
  virtual bool recall() = 0;
  /// Waits until the driver, too, has seen the launch end that this thread has just made.
  virtual void drain() = 0;
  /// Uses the copy engines. Whether it returns or throws, nothing that it issued is still running.
  virtual void copy(std::span<const PlainCopy> copies) = 0;
};

/// What lets another process of this host map an allocation.
struct IpcHandle {
  std::string handle;
  /// Where the allocation starts in this process.
  std::uint64_t base = 0;
};

/// Memory that is given up with the last copy of `owner`.
struct Allocation {
  Range addresses;
  std::shared_ptr<void> owner;
};

/// The unit in which a GPU's memory is mapped.
constexpr std::uint64_t kPageBytes = 2 * kMiB;
constexpr std::uint64_t whole_pages(std::uint64_t bytes) {
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

/// Memory of a GPU, apart from any address. It lasts while a process holds it, maps it or has its file.
struct Pages {
  std::uint64_t handle = 0;
  /// Whether it can be made a file, which its maker has to ask for.
  bool is_shareable = false;
  std::shared_ptr<void> owner;
};

/// The calls for driver-mapped memory. As for a `Driver`, any thread may make them.
class VirtualMemory {
 public:
  virtual ~VirtualMemory() = default;

  virtual std::shared_ptr<const Pages> create(int device, std::uint64_t bytes) = 0;
  /// Those that are mapped at the address. Null if none are, as in an allocation of cudaMalloc's.
  virtual std::shared_ptr<const Pages> retain(int device, std::uint64_t address) = 0;
  virtual Fd export_file(int device, const Pages& pages) = 0;
  virtual std::shared_ptr<const Pages> import_file(int device, const Fd& file) = 0;
  /// Addresses without memory. They must outlast their mappings.
  virtual Allocation reserve(int device, std::uint64_t bytes) = 0;
  /// Lets that GPU reach the pages at reserved addresses, until the result is gone.
  virtual std::shared_ptr<void> map(int device, Range at, const Pages& pages, bool writable) = 0;
};

/// The streams on which callers have work. No call makes a context on a GPU that has none.
class CallerStreams {
 public:
  virtual ~CallerStreams() = default;

  virtual bool is_capturing(Stream stream) = 0;
  /// Follows the work that is queued on `stream` now. Null if there can be none. Throws kInvalidArgument if
  /// it is capturing a graph.
  virtual std::unique_ptr<Event> record(Stream stream) = 0;
  /// A stream that a producer may tell to wait for its work, as DLPack has it.
  virtual std::uintptr_t spare_stream(int device) = 0;
};

/// Any thread may call any method, and keeps its own context. All may block, and throw kUnavailable.
/// A `device` is an ordinal, whose primary context is used: the one that the CUDA runtime and torch use.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual CallerStreams& streams() = 0;
  /// Throws if the driver lacks one of its calls.
  virtual VirtualMemory& virtual_memory() = 0;
  virtual bool can_share_files(int device) = 0;

  /// That of this thread's context, or else the first GPU on which the process has one.
  virtual std::optional<int> device_in_use() = 0;
  /// One call, which finds the buffer's id. Nothing unless a GPU's memory lies there. Unless the buffer is of
  /// cudaMalloc's, its addresses and its kind are left to `describe`.
  virtual std::optional<Buffer> look_up(std::uint64_t address) = 0;
  virtual std::optional<Buffer> describe(Buffer buffer, std::uint64_t address) = 0;
  /// Such as "0000:3b:00.0".
  virtual std::string bus_id(int device) = 0;

  virtual Allocation allocate(int device, std::uint64_t bytes) = 0;
  /// Host memory that every GPU can address. It is never freed, as that would wait for the whole GPU.
  virtual char* allocate_pinned(int device, std::uint64_t bytes) = 0;
  /// Makes host memory so, until the result is gone.
  virtual std::shared_ptr<void> pin(int device, Range range) = 0;

  /// Returns why that is impossible, if it is. It comes before the first `copy_stream`.
  virtual Outcome load_kernel(int device) = 0;
  virtual std::unique_ptr<CopyStream> copy_stream(int device) = 0;

  virtual IpcHandle export_memory(int device, Range range) = 0;
  virtual Allocation import_memory(int device, const std::string& handle) = 0;

  /// Readies memory for a NIC, and returns the dma-buf of the host's `pages` around it. If it throws, a NIC
  /// may still reach the memory by nvidia-peermem.
  virtual Fd share_with_nic(int device, Range addresses, Range pages) = 0;
  /// Makes what a NIC has written visible to kernels.
  virtual void flush_nic_writes(int device) = 0;
};

/// Loads and starts the driver. Throws kUnavailable, with the cause and the cure.
Driver& driver();
/// Null unless the process has started CUDA already. A process that starts it can no longer fork for it.
Driver* started_driver();
/// Whether CUDA can be used, and why not. Starts nothing.
std::string status();

}  // namespace towline::cuda
