#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "memory/range.h"
#include "memory/view.h"

namespace towline {
namespace cuda {
class Backing;
}

/// Runs of `run` contiguous bytes, repeated from `base` along `axes`, of which the last varies fastest.
struct Segment {
  std::uint64_t base = 0;
  std::uint64_t run = 0;
  std::vector<Axis> axes;
  /// The GPU that has the memory. It does not travel.
  int device = kHost;

  /// The address of the first run.
  std::uint64_t first() const;
};

/// Says at which address each byte of a payload lies. Its size grows with its lists, not with its runs,
/// and copies share those.
class Layout {
 public:
  /// Segments in a row that lie in one kind of memory, up to `end` in the payload.
  struct Stretch {
    int device;
    std::uint64_t end;
  };

  /// One segment, and where it lies.
  struct Placed {
    Range payload;
    Range extent;
    int device;
    /// Null if it is one run.
    const Segment* strided;
  };

  Layout() = default;
  /// Throws kInvalidArgument if a segment is empty, or a size or an address overflows.
  explicit Layout(std::vector<Segment> segments);
  static Layout of(const std::vector<Tensor>& tensors);
  static Layout of_views(const std::vector<View>& views);
  static Layout of_pieces(std::vector<Range> pieces);
  /// It allocates nothing. The run must not wrap around the address space.
  static Layout of_run(Range addresses, int device = kHost);
  static Layout of_bytes(std::string_view bytes) {
    return of_run({reinterpret_cast<std::uint64_t>(bytes.data()), bytes.size()});
  }

  std::vector<Segment> segments() const;
  template <class Visit>
  void for_each_segment(const Visit& visit) const {
    for (const Segment& segment : stored_segments()) visit(segment);
    if (!stored_segments().empty()) return;
    for (const Range run : extents()) visit(Segment{run.offset, run.length, {}, device_});
  }
  /// Calls `visit(placed)` for each segment that has a part of `range`, which must not be empty.
  template <class Visit>
  void visit(Range range, const Visit& visit) const {
    if (!parts_) return visit(Placed{{0, size_}, bounds_, device_, nullptr});
    const std::span<const Range> chosen = extents(range);
    const std::vector<std::uint64_t>& starts = parts_->starts;
    auto index = static_cast<std::size_t>(chosen.data() - parts_->extents.data());
    for (const Range extent : chosen) {
      const Segment* segment = parts_->segments.empty() ? nullptr : &parts_->segments[index];
      const std::uint64_t start = starts[index++];
      visit(Placed{{start, (index < starts.size() ? starts[index] : size_) - start},
                   extent,
                   segment != nullptr ? segment->device : device_,
                   segment != nullptr && !segment->axes.empty() ? segment : nullptr});
    }
  }
  /// True if it is empty, or its bytes lie back to back.
  bool is_one_run() const { return runs_ <= 1; }
  /// For each segment, the addresses from its lowest byte to its highest. They last as long as this copy of
  /// the layout.
  std::span<const Range> extents() const {
    return parts_ ? std::span(parts_->extents) : std::span(&bounds_, runs_);
  }
  /// The same for all segments together.
  Range bounds() const { return bounds_; }
  /// Those of the segments that have a part of `range`, which must not be empty.
  std::span<const Range> extents(Range range) const;
  std::uint64_t size() const { return size_; }
  /// The first GPU that has a part of it, or `kHost`.
  int device() const { return device_; }
  /// Null unless a GPU has a part of it.
  cuda::Backing* backing() const { return backing_.get(); }
  Stretch stretch_at(std::uint64_t offset) const;
  /// True if the runs are so short that packing them is cheaper than listing them for the kernel.
  bool is_fine() const;
  /// True if system calls cannot or should not be given its addresses.
  bool needs_packing() const { return device_ != kHost || is_fine(); }
  /// False if its segments, beside the largest manifest, could make a frame too long. A data connection needs
  /// none.
  bool fits_in_a_grant() const;
  bool lies_within(Range addresses) const { return size_ == 0 || addresses.contains(bounds_); }
  /// The same addresses, on a GPU.
  Layout on_device(int device) const;
  /// The same memory with a segment for each run, unless it has more than `most`.
  Layout as_runs(std::uint64_t most) const;
  /// The same layout with `from` moved to `to`.
  Layout rebased(std::uint64_t from, std::uint64_t to) const;

 private:
  friend class Cursor;
  /// The length of its lists of positions, each counted once.
  std::size_t listed_positions() const;

  struct Parts {
    /// Empty if each extent is one run, as a batch may have millions of those.
    std::vector<Segment> segments;
    std::vector<Range> extents;
    std::vector<std::uint64_t> starts;
    std::vector<Stretch> stretches;  // Empty if all is host memory.
  };

  std::span<const Segment> stored_segments() const {
    return parts_ ? std::span(parts_->segments) : std::span<const Segment>();
  }
  /// Adds a segment's bytes to the payload. Throws if that gets too large.
  void append(Parts& parts, Range extent, std::uint64_t bytes);

  /// Null if the layout is empty, or is the one run of its bounds.
  std::shared_ptr<const Parts> parts_;
  std::shared_ptr<cuda::Backing> backing_;
  Range bounds_;
  std::uint64_t size_ = 0;
  std::uint64_t runs_ = 0;
  int device_ = kHost;
};

}  // namespace towline
