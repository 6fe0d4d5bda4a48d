#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "memory/export.h"
#include "memory/layout.h"
#include "memory/stretches.h"

namespace towline {

/// What the exports of some kinds have of a layout.
struct Coverage {
  ExportSet exports{};
  /// Direct where they have all of a segment, and otherwise staged.
  Stretches stretches{};
};

struct MemoryRegion {
  enum class Kind : std::uint8_t {
    kExposed,     ///< Given by address. Peers may name it.
    kRegistered,  ///< Given as a tensor.
    kPool,
  };

  Range addresses;
  /// Whether peers may write to it, if it is exposed.
  bool writable = false;
  int device = kHost;
  Kind kind = Kind::kExposed;
  /// Keeps the memory; null if the caller does.
  std::shared_ptr<const void> owner{};
  std::vector<std::shared_ptr<Export>> exports{};
  /// Given by the table, from 1 upward.
  std::uint64_t id = 0;
  /// What the exports were made for: a caller's GPU buffers, unless it was unmapped, and a set of NICs.
  std::shared_ptr<const cuda::Buffers> buffers{};
  std::uint64_t nics = 0;

  /// The same without the owner and the exports.
  MemoryRegion outline() const { return {addresses, writable, device, kind, nullptr, {}, id, buffers, nics}; }
  bool is_callers_gpu_memory() const { return device != kHost && kind != Kind::kPool; }
};

/// The caller memory of a node at one moment. It is counted when statistics are asked for, and without a
/// lock.
struct HeldMemory {
  Range pool{};
  std::vector<Range> exposed{};
  std::vector<Range> registered{};
  /// Those of operations on tensors.
  std::vector<Layout> layouts{};

  /// Overlaps count once, but memory that is also exposed counts twice.
  std::uint64_t bytes() &&;
};

/// The regions of one node. They may repeat and overlap. It does no I/O, and is not thread-safe.
/// What it removes it returns, so that owners and exports can be released without a lock.
class RegionTable {
 public:
  RegionTable() = default;
  RegionTable(const RegionTable&) = delete;
  RegionTable& operator=(const RegionTable&) = delete;

  /// The result lasts until it is removed.
  const MemoryRegion& add(MemoryRegion region);
  /// One for each range. Throws kInvalidArgument, and then removes none.
  std::vector<MemoryRegion> remove_registered(std::span<const Range> ranges);
  /// Without a `length` the longest that starts at `address`, as its owner may be about to free it. Throws
  /// kNotFound.
  MemoryRegion remove_exposed(std::uint64_t address, std::uint64_t length = 0);
  /// Gives up all owners and exports. Exposed regions stay without them, as callers go on to remove those.
  std::vector<MemoryRegion> clear();
  /// Gives the region of that outline other exports, and leaves its old ones in `renewed`. If it has been
  /// removed, they stay there.
  void renew(MemoryRegion& renewed);
  /// Of all regions, or of those on GPUs.
  std::vector<MemoryRegion> outlines(bool only_on_gpus) const;
  bool has_one_that_starts_in(Range addresses) const;
  bool has_gpu_memory() const { return !on_gpus_.empty(); }

  /// True if exposed regions, one or several, give that right to all of `range`.
  bool is_exposed(Range range, Right right) const {
    const MemoryRegion* latest = latest_[static_cast<std::size_t>(right)];
    return (latest != nullptr && latest->addresses.contains(range)) || search_exposed(range, right);
  }
  /// One region that allows it by itself, or null.
  const MemoryRegion* exposed_at(Range range, Right right) const {
    const MemoryRegion* found = is_exposed(range, right) ? latest_[static_cast<std::size_t>(right)] : nullptr;
    return found != nullptr && found->addresses.contains(range) ? found : nullptr;
  }
  /// Throws kInvalidArgument unless each piece is exposed. `whose` is for the message.
  void check_exposed(const Layout& pieces, Right right, std::string_view whose) const;
  /// True if a piece that meets `removed` has lost that right.
  bool is_stranded(const Layout& pieces, Right right, Range removed) const;
  /// Exposed pieces, each marked with the GPU that has it. Nothing if no GPU has any, as the pieces are then
  /// right as they are.
  std::optional<Layout> located(const Layout& pieces) const;
  std::vector<Range> all_exposed() const;
  /// The start of the oldest exposed region, or zero.
  std::uint64_t oldest_exposed() const { return exposed_.empty() ? 0 : exposed_.begin()->second; }

  /// The exports that let peers read `layout`, or let the backend write it: those for neighbours to map, or
  /// else those for NICs. Pages that are no longer the layout's do not count, once it has been used.
  Coverage cover(const Layout& layout, bool for_mapping, Right right) const;

  /// Without the layouts, which the caller adds.
  HeldMemory held() const;

 private:
  /// By address, length and id.
  using Regions = std::map<std::tuple<std::uint64_t, std::uint64_t, std::uint64_t>, MemoryRegion>;
  /// By kind, and by the bits of their length. So a search for an address need look back only so far in each
  /// group, and one long region does not make it pass all short ones.
  using Groups = std::map<std::pair<MemoryRegion::Kind, int>, Regions>;

  bool search_exposed(Range range, Right right) const;
  /// One that fits and has the start of `wanted`, and as much of it as any does. Null if there is none.
  template <class Fits>
  const MemoryRegion* find(Range wanted, const Fits& fits) const;
  /// Calls `visit(region, part)` for each part of `range`. False if one has no region. Tries `latest` first.
  template <class Fits, class Visit>
  bool walk(Range range, const MemoryRegion*& latest, const Fits& fits, const Visit& visit) const;
  const MemoryRegion& insert(MemoryRegion region);
  MemoryRegion take(Groups::iterator group, Regions::iterator which);

  Groups groups_;
  /// The starts of the exposed regions, by id.
  std::map<std::uint64_t, std::uint64_t> exposed_;
  std::map<std::uint64_t, const MemoryRegion*> on_gpus_;
  std::uint64_t last_id_ = 0;
  /// For each right, the exposed region that last gave it. Most pieces lie where the one before did.
  mutable std::array<const MemoryRegion*, 2> latest_{};
};

}  // namespace towline
