// What the host and the kernel agree on.
#pragma once

#include <cstdint>

namespace towline::cuda {

/// Copies `count` runs of `length` bytes. One block of threads does one move.
struct Move {
  std::uint64_t to;
  std::uint64_t from;
  std::int64_t to_stride;
  std::int64_t from_stride;
  std::uint32_t length;
  std::uint32_t count;
};

constexpr unsigned kThreadsPerMove = 256;

}  // namespace towline::cuda
