#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "memory/layout.h"
#include "memory/registry.h"

namespace towline {

/// The caller memory that a node holds, for an operation or until it is unregistered. Not thread-safe.
/// Owners that it lets go of are returned, so that they can be released without a lock.
class Registrations {
 public:
  using Owners = std::vector<std::shared_ptr<const void>>;
  struct Held {
    Range addresses;
    int device;
    std::shared_ptr<void> owner;

    std::pair<std::uint64_t, std::uint64_t> key() const { return {addresses.offset, addresses.length}; }
  };

  /// Memory in `pool` is not the caller's, and is left out.
  explicit Registrations(Range pool) : pool_(pool) {}

  void acquire(const Layout& layout);
  void release(const Layout& layout);

  /// These two change nothing if they throw.
  void add(const std::vector<Tensor>& tensors);
  Owners remove(const std::vector<Tensor>& tensors);
  Owners clear();

  std::uint64_t bytes() const { return registry_.bytes(); }
  /// The layout's extents that lie in the pool. Any thread may ask.
  std::vector<Range> in_pool(const Layout& layout) const;
  /// The tensors' extents that do not. Any thread may ask this too.
  std::vector<Held> regions_of(const std::vector<Tensor>& tensors) const;

 private:
  using Key = std::pair<std::uint64_t, std::uint64_t>;

  const Range pool_;
  Registry registry_;
  std::multimap<Key, std::shared_ptr<void>> lasting_;
};

}  // namespace towline
