// The one kernel: it gathers, scatters and copies. `scripts/build kernels` makes move.ptx from this file.
#include "memory/cuda/move.h"

namespace towline::cuda {

struct alignas(16) Wide {
  std::uint64_t low;
  std::uint64_t high;
};

// Neighbouring threads take neighbouring words, across the ends of runs too.
template <class Word>
__device__ void move_words(const Move& move) {
  const std::uint32_t per_run = move.length / sizeof(Word);
  for (std::uint32_t word = threadIdx.x; word < per_run * move.count; word += kThreadsPerMove) {
    const std::int64_t run = word / per_run;
    reinterpret_cast<Word*>(move.to + run * move.to_stride)[word % per_run] =
        reinterpret_cast<const Word*>(move.from + run * move.from_stride)[word % per_run];
  }
}

extern "C" __global__ void towline_move(const Move* moves) {
  const Move move = moves[blockIdx.x];
  const std::uint64_t bits = move.to | move.from | move.to_stride | move.from_stride | move.length;
  if (bits % 16 == 0) {
    move_words<Wide>(move);
  } else if (bits % 4 == 0) {
    move_words<std::uint32_t>(move);
  } else if (bits % 2 == 0) {
    move_words<std::uint16_t>(move);
  } else {
    move_words<std::uint8_t>(move);
  }
}

}  // namespace towline::cuda
