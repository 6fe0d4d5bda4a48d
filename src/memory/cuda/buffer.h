#pragma once

#include <memory>
#include <vector>

#include "memory/range.h"

namespace towline::cuda {

/// One allocation on a GPU, or one mapping of pages into addresses that were reserved.
struct Buffer {
  enum class Kind : std::uint8_t {
    kAllocated,  ///< By cudaMalloc.
    kMapped,     ///< By cuMemMap, as torch's expandable segments and vLLM's KV cache are.
    kOther,      ///< Such as by cudaMallocAsync.
  };

  Range addresses;
  /// CUDA's buffer id. No other memory of this process ever has it, so it changes when an address gets new
  /// pages.
  std::uint64_t id = 0;
  int device = 0;
  Kind kind = Kind::kOther;
  /// If it is mapped: all the addresses that were reserved.
  Range reservation{};
};

/// By address.
using Buffers = std::vector<Buffer>;

}  // namespace towline::cuda
