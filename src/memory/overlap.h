// Whether tensors share a byte. They may interleave in any way without doing so.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "memory/comb.h"
#include "memory/ties.h"

namespace towline {

/// How far each page that a tensor names lies from the lowest of all. Most are never asked for.
class PageOffsets {
 public:
  PageOffsets() = default;
  PageOffsets(std::shared_ptr<const std::vector<std::int64_t>> pages, std::int64_t stride,
              std::int64_t lowest)
      : pages_(std::move(pages)), stride_(stride), lowest_(lowest) {}

  /// In their order, as a long list would otherwise miss the cache at each step of a search.
  const std::vector<std::uint64_t>& sorted();

 private:
  std::shared_ptr<const std::vector<std::int64_t>> pages_;
  std::int64_t stride_ = 0;
  std::int64_t lowest_ = 0;
  std::vector<std::uint64_t> sorted_;
};

/// The memory of tensors that name the same pages, or of those that name none.
struct Footprint {
  /// What stays the same whichever pages are named, as it does for all the requests of one cache.
  struct Geometry {
    /// For each tensor, its lowest page.
    std::vector<Comb> combs{};
    Step pages{};
    auto operator<=>(const Geometry&) const = default;
  };

  Geometry geometry{};
  /// For each comb, the index of its tensor.
  std::vector<std::size_t> tensors{};
  /// None if the tensors are whole.
  PageOffsets offsets{};
  /// For whoever puts it into an index.
  const void* owner = nullptr;
};

/// The tensors must have a `Layout`. Empty ones are left out, and so are the later names of tied ones.
std::vector<Footprint> footprints_of(const std::vector<Tensor>& tensors, const Ties& ties);

/// Finds a footprint that shares a byte with another, at a cost that does not grow with the number it holds.
class OverlapIndex {
  /// The footprints of one geometry, which share their combs in the index, and are told apart by page.
  struct Cache;
  /// A comb of a footprint, or the same tensor of all footprints of a cache.
  struct Member {
    const Footprint* footprint;
    Cache* cache;
    std::size_t comb;
  };
  using Places = std::vector<CombIndex<Member>::Place>;
  using Users = std::multimap<std::uint64_t, const Footprint*>;
  struct Cache {
    const Footprint::Geometry* geometry = nullptr;
    Places places;
    Users users;
    /// Whether its tensors lie apart, so that different pages do too.
    bool is_apart = false;
    /// For each comb, the latest search that has looked at its pages.
    std::vector<std::uint64_t> searched;
  };

 public:
  /// What `remove` needs.
  struct Entry {
    Places places;
    Cache* cache = nullptr;
    std::vector<Users::iterator> pages;
  };
  struct Hit {
    /// The index of a tensor of the footprint that was asked about, and that of one of `other`.
    std::size_t tensor;
    const Footprint* other;
    std::size_t other_tensor;
  };

  /// The footprint must stay as it is until `entry` is removed, which it must be even if this throws.
  void add(Footprint& footprint, Entry& entry);
  void remove(const Entry& entry);
  std::optional<Hit> find(Footprint& footprint);
  /// The same for one comb.
  std::optional<Hit> find(std::uint64_t low, const Pattern& pattern) {
    return combs_.empty() ? std::nullopt : search(low, pattern, nullptr);
  }

 private:
  std::optional<Hit> search(std::uint64_t low, const Pattern& pattern, const Cache* skipped);
  bool is_crowded(const Footprint::Geometry& geometry) const;

  CombIndex<Member> combs_;
  std::map<Footprint::Geometry, Cache> caches_;
  std::uint64_t searches_ = 0;
};

/// The indices of two tensors that share a byte and are not tied, in their order. They must have a `Layout`.
std::optional<std::pair<std::size_t, std::size_t>> find_overlap(const std::vector<Tensor>& tensors);

}  // namespace towline
