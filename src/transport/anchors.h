// NICs and other processes' GPUs reach only memory that was made ready for them, which is slow. So that is
// done once, for the pool and for what callers register. All other memory is staged.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "memory/cuda/driver.h"
#include "transport/rdma/fabric.h"

namespace towline {

/// One such region. Releasing the last copy may block.
struct Anchor {
  Range addresses;
  int device = kHost;
  /// True if it was given by address.
  bool is_exposed = false;
  /// Keeps the pool; a caller's memory is the caller's to keep.
  std::shared_ptr<const void> memory{};
  /// Each is empty where it does not apply, or has failed.
  rdma::Enrolment enrolment{};
  cuda::Export exported{};
  std::uint64_t id = 0;
};

/// The anchors that hold a layout. Both their starts and their ends rise.
using Cover = std::vector<std::shared_ptr<const Anchor>>;

/// What a NIC needs for `cover`, with keys of one kind: `&Key::local` or `&Key::remote`.
wire::Reach reach_of(const Cover& cover, std::uint32_t rdma::Key::* which);
/// The one among such windows that has `address` and reaches furthest. Throws kRefused if none has it.
inline const wire::Window& window_at(const wire::Reach& reach, std::uint64_t address) {
  const auto after = std::ranges::upper_bound(
      reach.windows, address, {}, [](const wire::Window& window) { return window.addresses.offset; });
  if (after == reach.windows.begin() || !after[-1].addresses.contains({address, 1})) {
    fail(Code::kRefused, "the peer granted memory that is out of bounds");
  }
  return after[-1];
}

/// A node's anchors. They may repeat and overlap. Not thread-safe.
class Anchors {
 public:
  using Fits = bool (*)(const Anchor&);

  void add(Anchor anchor);
  /// These three return what they have removed, so that it can be released without a lock.
  std::shared_ptr<const Anchor> remove(Range addresses);
  std::shared_ptr<const Anchor> remove_longest_exposed(std::uint64_t address);
  Cover clear();
  bool contains(const Anchor& anchor) const;

  /// Empty unless anchors that `fit` hold all of the layout.
  Cover cover(const Layout& layout, Fits fits) const;
  /// A layout of pieces by address, with each piece marked by the GPU that has it.
  std::shared_ptr<const Layout> located(std::shared_ptr<const Layout> pieces) const;

 private:
  using Table = std::multimap<std::uint64_t, std::shared_ptr<const Anchor>>;

  /// One that holds the start of `wanted`, and as much of it as any does. Null if there is none.
  const std::shared_ptr<const Anchor>* find(Range wanted, Fits fits) const;
  std::shared_ptr<const Anchor> take(Table::const_iterator which);

  Table by_start_;
  std::uint64_t longest_ = 0;
  std::uint64_t last_id_ = 0;
  std::size_t on_gpus_ = 0;
};

}  // namespace towline
