// All that Towline asks of CUDA. The driver is loaded at run time, so one build serves every machine.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/error.h"
#include "base/fd.h"
#include "memory/cuda/move.h"
#include "memory/layout.h"

namespace towline::cuda {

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

/// A private stream on one GPU, for one thread at a time.
class CopyStream {
 public:
  static constexpr std::size_t kMostMoves = 16384;

  virtual ~CopyStream() = default;
  /// These two take addresses of this GPU or of pinned memory. Whether they return or throw, nothing that
  /// they issued is still running. `copy` uses the copy engines, and needs moves of one run each.
  virtual void copy(std::span<const Move> moves) = 0;
  virtual void launch(std::span<const Move> moves) = 0;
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

/// Any thread may call any method, and keeps its own context. All may block, and throw kUnavailable.
/// A `device` is an ordinal, whose primary context is used: the one that the CUDA runtime and torch use.
class Driver {
 public:
  virtual ~Driver() = default;

  /// That of this thread's context, or else the first GPU on which the process has one.
  virtual std::optional<int> device_in_use() = 0;
  /// Nothing unless all of `range` is memory of one GPU.
  virtual std::optional<int> device_of(Range range) = 0;
  /// Such as "0000:3b:00.0".
  virtual std::string bus_id(int device) = 0;

  virtual Allocation allocate(int device, std::uint64_t bytes) = 0;
  /// Host memory that every GPU can address. It is never freed, as that would wait for the whole GPU.
  virtual char* allocate_pinned(int device, std::uint64_t bytes) = 0;
  /// Makes host memory so, until the result is gone.
  virtual std::shared_ptr<void> pin(int device, Range range) = 0;

  virtual bool is_capturing(Stream stream) = 0;
  /// Follows the work that is queued on `stream` now. Null if there can be none.
  virtual std::unique_ptr<Event> record(Stream stream) = 0;
  /// A stream that a producer may tell to wait for its work, as DLPack has it.
  virtual std::uintptr_t spare_stream(int device) = 0;
  virtual std::unique_ptr<CopyStream> copy_stream(int device) = 0;

  virtual IpcHandle export_memory(int device, Range range) = 0;
  virtual Allocation import_memory(int device, const std::string& handle) = 0;

  /// Readies memory for a NIC. Returns the dma-buf of the `pages` around it, or no file if the GPU makes
  /// none.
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
