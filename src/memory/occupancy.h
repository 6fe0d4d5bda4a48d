// The caller memory that the operations of this process read and write, whichever node has them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "memory/layout.h"
#include "memory/manifest.h"

namespace towline {

/// What one operation does with its tensors.
struct MemoryUse {
  /// These two name it in errors. The verb must be a literal.
  std::string_view verb;
  std::string key;
  bool writes;
  std::shared_ptr<const Manifest> manifest;
  Layout layout;
};

struct Occupant;
/// Never waits for another thread, as it may run on one that sends heartbeats.
struct Vacate {
  void operator()(Occupant* occupant) const;
};
using Occupation = std::unique_ptr<Occupant, Vacate>;

/// Records the use until the result is released. Throws kInvalidArgument if it shares a byte with another,
/// unless both only read. Memory is known by its address, so two mappings of one file count as different.
Occupation occupy(MemoryUse use, const std::vector<Tensor>& tensors);

}  // namespace towline
