#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "memory/cuda/pinned.h"

namespace towline {

/// A page-aligned buffer through which bytes pass on their way to or from `device`: pinned, if that is a GPU.
/// `bytes` must be whole pages.
inline std::shared_ptr<char> scratch(int device, std::uint64_t bytes) {
  if (device != kHost) return cuda::borrow_pinned(device, bytes);
  std::shared_ptr<char> buffer(static_cast<char*>(std::aligned_alloc(4096, bytes)), std::free);
  if (!buffer) throw std::bad_alloc();
  return buffer;
}

}  // namespace towline
