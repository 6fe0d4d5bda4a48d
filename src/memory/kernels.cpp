#include "memory/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace towline::host {
namespace {

// Shorter turns leave streaming stores too many half-filled buffers.
constexpr std::size_t kTurn = 4 * kLine;

template <void (*kCopyLine)(char*, const char*)>
void weave(std::span<const Strand> strands, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + kTurn <= bytes; at += kTurn) {
    for (const Strand strand : strands) {
      for (std::size_t line = 0; line < kTurn; line += kLine) {
        kCopyLine(strand.to + at + line, strand.from + at + line);
      }
    }
  }
  for (const Strand strand : strands) {
    for (std::size_t line = at; line < bytes; line += kLine) kCopyLine(strand.to + line, strand.from + line);
  }
}

void copy_line(char* to, const char* from) { std::memcpy(to, from, kLine); }

constexpr Kernels kPortable{"portable", weave<copy_line>, weave<copy_line>};

#ifdef __x86_64__
template <bool kStreams>
[[gnu::target("avx2")]] void copy_line_avx2(char* to, const char* from) {
  for (std::size_t half = 0; half < 2; ++half) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + half);
    __m256i* place = reinterpret_cast<__m256i*>(to) + half;
    kStreams ? _mm256_stream_si256(place, bytes) : _mm256_storeu_si256(place, bytes);
  }
}

template <bool kStreams>
[[gnu::target("avx512f")]] void copy_line_avx512(char* to, const char* from) {
  const __m512i bytes = _mm512_loadu_si512(from);
  kStreams ? _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bytes) : _mm512_storeu_si512(to, bytes);
}

template <bool kStreams>
[[gnu::target("avx2"), gnu::flatten]] void weave_avx2(std::span<const Strand> strands, std::size_t bytes) {
  // On Zen 3, streaming stores to more than two places in turns run at half the speed.
  const std::size_t most = kStreams ? 2 : strands.size();
  for (std::size_t first = 0; first < strands.size(); first += most) {
    weave<copy_line_avx2<kStreams>>(strands.subspan(first, std::min(most, strands.size() - first)), bytes);
  }
}

template <bool kStreams>
[[gnu::target("avx512f"), gnu::flatten]] void weave_avx512(std::span<const Strand> strands,
                                                           std::size_t bytes) {
  weave<copy_line_avx512<kStreams>>(strands, bytes);
}

constexpr std::array kAllKernels{Kernels{"avx512", weave_avx512<false>, weave_avx512<true>},
                                 Kernels{"avx2", weave_avx2<false>, weave_avx2<true>}, kPortable};
#endif

}  // namespace

#ifdef __x86_64__
std::span<const Kernels> usable_kernels() {
  // CPUs from before VBMI2 lower their clock for 512-bit instructions, which the host program would pay for.
  if (__builtin_cpu_supports("avx512vbmi2")) return kAllKernels;
  return std::span(kAllKernels).subspan(__builtin_cpu_supports("avx2") ? 1 : 2);
}

void drain_streaming_stores() { _mm_sfence(); }
#else
std::span<const Kernels> usable_kernels() { return {&kPortable, 1}; }

void drain_streaming_stores() {}
#endif

}  // namespace towline::host
