#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/text.h"
#include "memory/range.h"
#include "memory/ties.h"
#include "towline/tensor.h"

namespace towline {

constexpr std::size_t kMaxTensors = 65536;
/// Caps an item's metadata, names and shapes together, so that its grant fits in a frame.
constexpr std::uint64_t kMaxManifestBytes = 16 * kMiB;

struct TensorSpec {
  std::string name;
  DType dtype;
  Shape shape;
  bool operator==(const TensorSpec&) const = default;
};

/// An item without its memory. Its payload is the tensors' elements, row-major and back to back.
struct Manifest {
  std::vector<TensorSpec> tensors;
  std::string metadata;
  /// As the tensors were at their source. The payload has each name's elements all the same.
  Ties ties{};

  bool operator==(const Manifest&) const = default;

  /// Throws kInvalidArgument, as `check` does.
  static Manifest of(const std::vector<Tensor>& tensors, std::string metadata);
  /// Throws kInvalidArgument for a bad dtype or shape, a repeated name, or a size past the limits.
  /// The other methods need a manifest that has passed.
  void check() const;

  std::uint64_t payload_bytes() const;
  /// Those of its metadata, names and shapes.
  std::uint64_t described_bytes() const;
  /// The room that `place` needs: more than the payload, as each tensor is aligned.
  std::uint64_t placed_bytes() const;
  /// Where in that room each tensor lies.
  std::vector<Range> placement() const;
  /// Dense tensors in the memory at `base`.
  std::vector<Tensor> place(char* base, int device, const std::shared_ptr<void>& owner) const;

  /// The same in new memory of the host, outside any pool.
  std::vector<Tensor> allocate() const;

  /// For each tensor, the index of its namesake in `out`. Throws kInvalidArgument unless the two agree in
  /// names, dtypes and shapes.
  std::vector<std::size_t> match(const Manifest& out, std::string_view called = "out") const;
  /// Throws kInvalidArgument unless the item can land in `out`: they match, and what is tied there is tied
  /// here.
  void check_fit(const Manifest& out) const;
};

/// A tensor's path, for a message.
std::string place_of(const std::string& name);

}  // namespace towline
