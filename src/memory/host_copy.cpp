#include "memory/host_copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "memory/cursor.h"
#include "memory/kernels.h"

namespace towline::host {
namespace {

// Shorter runs fill too few whole lines for a kernel.
constexpr std::size_t kShortestStrand = 2 * kLine;
constexpr std::int64_t kBytesAhead = 8 * kKiB;

/// Gathers runs into sets of equally long strands for a kernel. All have landed after `finish`.
class CopyBatcher {
 public:
  explicit CopyBatcher(bool streams) : streams_(streams) {}

  void add(char* to, const char* from, std::size_t bytes) {
    const std::size_t head = streams_ ? std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine) : 0;
    const std::size_t end = head + (bytes - head) / kLine * kLine;
    if (head > 0) std::memcpy(to, from, head);
    for (std::size_t at = head; at < end; at += kLongest) {
      const std::size_t length = std::min(kLongest, end - at);
      if (length != length_ || count_ == strands_.size()) flush();
      length_ = length;
      strands_[count_++] = {to + at, from + at};
    }
    if (end < bytes) std::memcpy(to + end, from + end, bytes - end);
  }

  void flush() {
    if (count_ > 0) kernel_({strands_.data(), std::exchange(count_, 0)}, length_);
  }

  void finish() {
    flush();
    if (streams_) drain_streaming_stores();
  }

 private:
  static constexpr std::size_t kLongest = 4 * kKiB;

  const bool streams_;
  const Weave kernel_ = streams_ ? usable_kernels().front().streaming : usable_kernels().front().cached;
  std::array<Strand, 8> strands_{};
  std::size_t count_ = 0;
  std::size_t length_ = 0;
};

// A guarded copy may be left without unwinding.
static_assert(std::is_trivially_destructible_v<CopyBatcher> && std::is_trivially_destructible_v<Cursor>);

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

// The CPU does not foresee short runs with gaps between them, so it is told of those that come next.
void weave_runs(CopyBatcher& batcher, char* to, std::int64_t to_stride, const char* from,
                std::int64_t from_stride, const Row& row) {
  const auto count = static_cast<std::int64_t>(row.count);
  const auto length = static_cast<std::int64_t>(row.length);
  const bool prefetches = from_stride != length && 2 * length < kBytesAhead;
  const std::int64_t ahead = prefetches ? kBytesAhead / length : count;
  for (std::int64_t run = 0; run < count; ++run) {
    for (std::int64_t at = 0; run + ahead < count && at < length; at += kLine) {
      __builtin_prefetch(from + (run + ahead) * from_stride + at, 0, 2);
    }
    batcher.add(to + run * to_stride, from + run * from_stride, row.length);
    if (prefetches) batcher.flush();  // Prefetches in bursts would stall.
  }
}

void copy_runs(CopyBatcher& batcher, char* to, std::int64_t to_stride, const char* from,
               std::int64_t from_stride, const Row& row) {
  if (row.length >= kShortestStrand) return weave_runs(batcher, to, to_stride, from, from_stride, row);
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
  alignas(kLine) std::array<char, 32 * kKiB> buffer;
  for (std::uint64_t at = range.offset; at < range.end(); at += buffer.size()) {
    const Range part{at, std::min<std::uint64_t>(buffer.size(), range.end() - at)};
    host::gather(source, part, buffer.data());
    host::scatter(buffer.data(), destination, part);
  }
}

}  // namespace

void gather(const Layout& source, Range range, char* buffer) {
  CopyBatcher batcher(false);
  for (Cursor cursor(source, range); cursor.left() > 0;) {
    const Row row = cursor.next_row();
    copy_runs(batcher, buffer, static_cast<std::int64_t>(row.length), row.pointer(), row.stride, row);
    buffer += row.count * row.length;
  }
  batcher.finish();
}

void scatter(const char* buffer, const Layout& destination, Range range) {
  CopyBatcher batcher(destination.size() >= kStreamFrom);
  for (Cursor cursor(destination, range); cursor.left() > 0;) {
    const Row row = cursor.next_row();
    copy_runs(batcher, row.pointer(), row.stride, buffer, static_cast<std::int64_t>(row.length), row);
    buffer += row.count * row.length;
  }
  batcher.finish();
}

void copy(const Layout& source, const Layout& destination, Range range) {
  if (source.is_fine() || destination.is_fine()) return copy_fine(source, destination, range);
  CopyBatcher batcher(destination.size() >= kStreamFrom);
  Cursor reader(source, range);
  Cursor writer(destination, range);
  while (reader.left() > 0) {
    const Row from = reader.peek();
    const Row to = writer.peek();
    const std::uint64_t bytes = std::min(from.length, to.length);
    batcher.add(to.pointer(), from.pointer(), bytes);
    reader.skip(bytes);
    writer.skip(bytes);
  }
  batcher.finish();
}

}  // namespace towline::host
