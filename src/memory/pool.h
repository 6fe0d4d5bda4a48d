#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "base/error.h"
#include "memory/layout.h"
#include "memory/manifest.h"
#include "memory/shared_memory.h"
#include "memory/slot.h"
#include "towline/options.h"

namespace towline {

/// The memory of a node's pool: shared memory of the host, or one allocation on a GPU.
class Pool {
 public:
  /// Throws kUnavailable if it cannot be had.
  explicit Pool(const Options& options);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  /// Giving memory back to CUDA may wait for the whole GPU, so it is left to another thread, unless the last
  /// holder has called `release`.
  ~Pool();
  void release() { hold_.reset(); }

  char* data() const { return reinterpret_cast<char*>(addresses_.offset); }
  Range addresses() const { return addresses_; }
  int device() const { return device_; }
  /// The file that peers may map; -1 on a GPU, or if it cannot be sealed.
  int file() const { return shared_ ? shared_->file() : -1; }

  /// Where the tensors that `manifest.place` puts into a slot lie in the pool's own mapping, which is the
  /// only one that neighbours, NICs and GPUs know.
  Layout layout(const Slot& slot, const Manifest& manifest) const;
  /// Where a slot is contiguous, for as long as a copy of it lives. The first call for a scattered slot maps
  /// it, which takes a system call for each extent and may throw kUnavailable.
  char* address(const Slot& slot) const;
  /// The same bytes, but in the pool's own mapping as far as they lie in scattered slots. A strided segment
  /// that spans extents stays as it is, and so moves as caller memory does.
  Layout locate(Layout layout) const;
  /// The memory of the pool that lies within the bounds of each segment.
  std::vector<Range> part_of(const Layout& layout) const;

  /// Takes a host pool's pages for as long as `goes_on` says, also while they are in use. Throws kUnavailable
  /// rather than take the last memory that the process may have.
  void prefault(const std::function<bool()>& goes_on);
  /// Lets GPUs reach a host pool without a copy in between. Only the first call tries, and reports a failure.
  Outcome pin(int device);
  bool is_pinned() const { return is_pinned_; }

  /// The node has yet to try to show it to its NICs and GPUs.
  std::atomic<bool> awaits_export = true;

 private:
  int device_ = kHost;
  Range addresses_;
  std::shared_ptr<SharedMemory> shared_;
  /// The GPU's memory, or the pinning of the host's.
  std::shared_ptr<void> hold_;
  std::once_flag pinning_;
  std::atomic<bool> is_pinned_ = false;
};

}  // namespace towline
