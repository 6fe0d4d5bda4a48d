#include "memory/host_copy.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/text.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace towline::host {
namespace {

// A payload below this is likely to be used while it is still in the cache.
constexpr std::uint64_t kStreamFrom = 8 * kMiB;

#ifdef __x86_64__
constexpr std::size_t kLine = 64;

__attribute__((target("avx2"))) void stream_lines(char* to, const char* from, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kLine) {
    const auto* in = reinterpret_cast<const __m256i*>(from + at);
    auto* out = reinterpret_cast<__m256i*>(to + at);
    const __m256i low = _mm256_loadu_si256(in);
    const __m256i high = _mm256_loadu_si256(in + 1);
    _mm256_stream_si256(out, low);
    _mm256_stream_si256(out + 1, high);
  }
}

void stream(char* to, const char* from, std::size_t bytes) {
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  const std::size_t body = __builtin_cpu_supports("avx2") ? (bytes - head) / kLine * kLine : 0;
  std::memcpy(to, from, head);
  if (body > 0) stream_lines(to + head, from + head, body);
  std::memcpy(to + head + body, from + head + body, bytes - head - body);
}

// Streaming stores are not ordered with later ones, such as the store that reports them finished.
void drain_streaming_stores() { _mm_sfence(); }
#else
void stream(char* to, const char* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
void drain_streaming_stores() {}
#endif

// With a constant length, each memcpy becomes one load and one store.
template <std::size_t kLength>
void copy_runs_of(char* to, std::int64_t to_stride, const char* from, std::int64_t from_stride,
                  const Row& row) {
  const std::size_t length = kLength == 0 ? row.length : kLength;
  const auto count = static_cast<std::int64_t>(row.count);
  for (std::int64_t run = 0; run < count; ++run) {
    std::memcpy(to + run * to_stride, from + run * from_stride, length);
  }
}

void copy_runs(char* to, std::int64_t to_stride, const char* from, std::int64_t from_stride, const Row& row) {
  switch (row.length) {
    case 1:
      return copy_runs_of<1>(to, to_stride, from, from_stride, row);
    case 2:
      return copy_runs_of<2>(to, to_stride, from, from_stride, row);
    case 4:
      return copy_runs_of<4>(to, to_stride, from, from_stride, row);
    case 8:
      return copy_runs_of<8>(to, to_stride, from, from_stride, row);
    default:
      return copy_runs_of<0>(to, to_stride, from, from_stride, row);
  }
}

void copy_fine(const Layout& source, const Layout& destination, Range range) {
  std::array<char, 16 * kKiB> buffer;
  for (std::uint64_t at = range.offset; at < range.end(); at += buffer.size()) {
    const Range part{at, std::min<std::uint64_t>(buffer.size(), range.end() - at)};
    host::gather(source, part, buffer.data());
    host::scatter(buffer.data(), destination, part);
  }
}

}  // namespace

void gather(const Layout& source, Range range, char* buffer) {
  for (Cursor cursor(source, range); cursor.left() > 0;) {
    const Row row = cursor.next_row();
    copy_runs(buffer, static_cast<std::int64_t>(row.length), row.pointer(), row.stride, row);
    buffer += row.count * row.length;
  }
}

void scatter(const char* buffer, const Layout& destination, Range range) {
  for (Cursor cursor(destination, range); cursor.left() > 0;) {
    const Row row = cursor.next_row();
    copy_runs(row.pointer(), row.stride, buffer, static_cast<std::int64_t>(row.length), row);
    buffer += row.count * row.length;
  }
}

void copy(const Layout& source, const Layout& destination, Range range) {
  if (source.is_fine() || destination.is_fine()) return copy_fine(source, destination, range);
  const bool streaming = destination.size() >= kStreamFrom;
  Cursor reader(source, range);
  Cursor writer(destination, range);
  while (reader.left() > 0) {
    const Row from = reader.peek();
    const Row to = writer.peek();
    const std::uint64_t bytes = std::min(from.length, to.length);
    if (streaming) {
      stream(to.pointer(), from.pointer(), bytes);
    } else {
      std::memcpy(to.pointer(), from.pointer(), bytes);
    }
    reader.skip(bytes);
    writer.skip(bytes);
  }
  if (streaming) drain_streaming_stores();
}

}  // namespace towline::host
