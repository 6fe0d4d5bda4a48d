#pragma once

#include <map>
#include <vector>

#include "memory/cuda/mirror.h"
#include "memory/cuda/move.h"
#include "memory/layout.h"

namespace towline::cuda {

/// Writes down the two ends of one launch for the kernel. The work grows with the segments and with the part
/// of each list that is used, which is copied as it lies.
class CopyPlan {
 public:
  static constexpr std::size_t kMostBytes = 1536 * kKiB;

  /// Adds `range` of a layout, whose addresses `shifts` may move. The result is of no use unless it `fits`.
  PlanSide add(const Layout& layout, Range range, const Shifts& shifts);
  bool fits() const { return fits_; }
  /// Whether the end that was added last has memory that its `shifts` lack.
  bool has_unshifted() const { return has_unshifted_; }
  std::size_t size() const { return size_; }
  /// The layouts must still exist.
  void write_to(char* buffer) const;

 private:
  /// The positions of a list that the plan has, and where the first of the whole list would lie.
  struct Window {
    Range positions;
    std::uint64_t list;
  };

  /// These return where the values will lie.
  template <class Value>
  std::uint64_t refer_to(std::span<const Value> values);
  template <class Value>
  std::uint64_t append(std::vector<Value> values);
  PlanShape add_shape(const Segment& segment, Range part);
  std::uint64_t add_list(const Positions& list, Range positions);

  /// By where they will lie.
  std::vector<std::pair<std::uint64_t, std::span<const std::byte>>> parts_;
  std::vector<std::shared_ptr<const void>> kept_;
  std::size_t size_ = 0;
  std::map<const Positions*, Window> windows_;
  bool fits_ = true;
  bool has_unshifted_ = false;
};

}  // namespace towline::cuda
