#include "memory/occupancy.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <unordered_map>

#include "base/error.h"
#include "base/safeguard.h"
#include "memory/overlap.h"

namespace towline {
namespace {

// The tensors of an access that name one list of pages, or all that name none.
struct Footprint {
  // With all pages, and not only those that are named.
  Layout whole;
  std::shared_ptr<const PageLists::List> pages;
  // Equal for all that name pages of the same tensors, as the requests of one cache do. Else it is unique.
  std::vector<std::int64_t> geometry{};
};

struct Occupant {
  Access access;
  std::vector<Footprint> footprints{};
  // Its place in the list of those that are not yet indexed.
  std::optional<std::list<Occupant*>::iterator> unindexed{};
};

std::vector<Footprint> footprints_of(const Access& access, const std::vector<Tensor>& tensors) {
  if (std::ranges::none_of(tensors, [](const Tensor& tensor) { return tensor.pages != nullptr; })) {
    return {{access.layout, nullptr}};
  }
  PageLists lists;
  std::map<const PageLists::List*, std::vector<Tensor>> by_list;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (is_first_name(access.manifest->ties, index) && tensors[index].nbytes() > 0) {
      by_list[lists.first_equal(tensors[index])].push_back(tensors[index]);
    }
  }
  std::vector<Footprint> footprints;
  for (auto& [list, group] : by_list) {
    Footprint& footprint = footprints.emplace_back(Footprint{{}, group.front().pages});
    for (Tensor& tensor : group) {
      if (tensor.pages) add_geometry(tensor, footprint.geometry);
      tensor.pages.reset();
    }
    footprint.whole = Layout::of(group);
  }
  return footprints;
}

// Either the readers or the writers. It finds those that may meet a footprint without visiting the rest.
// They are indexed only once somebody asks, so a process that only offers, or has one get at a time, pays for
// no index.
class Occupants {
 public:
  void add(Occupant& occupant) { occupant.unindexed = unindexed_.insert(unindexed_.end(), &occupant); }

  void remove(const Occupant& occupant) {
    if (occupant.unindexed) {
      unindexed_.erase(*occupant.unindexed);
      return;
    }
    for (const Footprint& footprint : occupant.footprints) leave_area(occupant, footprint);
  }

  std::set<const Occupant*> near(const Occupant& newcomer) {
    for (; !unindexed_.empty(); unindexed_.pop_front()) {
      Occupant& occupant = *unindexed_.front();
      occupant.unindexed.reset();
      for (Footprint& footprint : occupant.footprints) enter_area(occupant, footprint);
    }
    std::set<const Occupant*> found;
    if (areas_.empty()) return found;
    for (const Footprint& footprint : newcomer.footprints) {
      for (Area* area : areas_near(footprint.whole)) {
        if (may_meet(*area, footprint)) found.insert(area->occupants.begin(), area->occupants.end());
      }
    }
    return found;
  }

 private:
  // The footprints of one geometry.
  struct Area {
    Layout whole;
    const std::vector<std::int64_t>* geometry = nullptr;
    std::multiset<const Occupant*> occupants{};
    std::unordered_map<std::int64_t, std::size_t> users_of_page{};
    // Whether its tensors lie apart, so that different pages do too. Found out when it is first needed.
    std::optional<bool> is_disjoint{};
  };
  // The bit width of its length, its start and its end. Within one width, an extent that meets another starts
  // a bounded distance before it.
  using Extent = std::tuple<int, std::uint64_t, std::uint64_t, Area*>;

  static Extent extent_of(Range range, Area& area) {
    return {static_cast<int>(std::bit_width(range.length)), range.offset, range.end(), &area};
  }

  static bool may_meet(Area& area, const Footprint& footprint) {
    if (footprint.geometry != *area.geometry) return find_overlap(area.whole, footprint.whole).has_value();
    if (!area.is_disjoint) area.is_disjoint = !find_overlap(area.whole);
    return !*area.is_disjoint || std::ranges::any_of(*footprint.pages, [&](auto page) {
      return area.users_of_page.contains(page);
    });
  }

  void enter_area(const Occupant& occupant, Footprint& footprint) {
    if (!footprint.pages) footprint.geometry = {reinterpret_cast<std::int64_t>(&footprint)};
    const auto [place, is_new] = areas_.try_emplace(footprint.geometry, Area{footprint.whole});
    Area& area = place->second;
    area.geometry = &place->first;
    area.occupants.insert(&occupant);
    if (is_new) {
      for (const Range range : covering_ranges(area.whole)) extents_.insert(extent_of(range, area));
    }
    if (!footprint.pages) return;
    for (const std::int64_t page : *footprint.pages) ++area.users_of_page[page];
  }

  void leave_area(const Occupant& occupant, const Footprint& footprint) {
    const auto place = areas_.find(footprint.geometry);
    Area& area = place->second;
    area.occupants.erase(area.occupants.find(&occupant));
    if (area.occupants.empty()) {
      for (const Range range : covering_ranges(area.whole)) extents_.erase(extent_of(range, area));
      areas_.erase(place);
      return;
    }
    for (const std::int64_t page : *footprint.pages) {
      if (--area.users_of_page[page] == 0) area.users_of_page.erase(page);
    }
  }

  std::set<Area*> areas_near(const Layout& layout) const {
    std::set<Area*> found;
    const auto first = [this](int width, std::uint64_t start) {
      return extents_.lower_bound({width, start, 0, nullptr});
    };
    for (const Range range : covering_ranges(layout)) {
      for (auto at = extents_.begin(); at != extents_.end();) {
        const int width = std::get<0>(*at);
        const std::uint64_t longest = ~std::uint64_t{0} >> (64 - width);
        const auto last = first(width, range.end());
        for (at = first(width, range.offset - std::min(range.offset, longest)); at != last; ++at) {
          if (std::get<2>(*at) > range.offset) found.insert(std::get<3>(*at));
        }
        at = first(width + 1, 0);
      }
    }
    return found;
  }

  std::list<Occupant*> unindexed_;
  std::map<std::vector<std::int64_t>, Area> areas_;
  std::set<Extent> extents_;
};

struct Occupancy {
  std::mutex mutex;
  Occupants readers;
  Occupants writers;

  Occupants& of(const Access& access) { return access.writes ? writers : readers; }
};

// Never destroyed, as threads may outlive statics. A forked child has no operations, and starts afresh.
Occupancy& occupancy() {
  static Occupancy* current = [] {
    ::pthread_atfork(nullptr, nullptr, [] { current = new Occupancy; });
    return new Occupancy;
  }();
  return *current;
}

// Tensors of no bytes have no segment.
std::string name_segment(const Access& access, std::size_t segment) {
  const auto found = std::ranges::find_if(access.manifest->tensors, [&](const TensorSpec& spec) {
    return std::ranges::count(spec.shape, 0) == 0 && segment-- == 0;
  });
  return cat(access.writes ? "out" : "the source", " at ", place_of(found->name));
}

void check_apart(const Occupant& newcomer, Occupants& others) {
  const Access& own = newcomer.access;
  for (const Occupant* occupant : others.near(newcomer)) {
    const Access& other = occupant->access;
    if (const auto overlap = find_overlap(own.layout, other.layout)) {
      fail(Code::kInvalidArgument, own.verb, ' ', quote(own.key), ": ", name_segment(own, overlap->first),
           " shares memory with ", name_segment(other, overlap->second), " of ", other.verb, ' ',
           quote(other.key),
           ", which has not ended; wait for that operation, cancel it, or use other memory");
    }
  }
}

}  // namespace

std::shared_ptr<void> occupy(Access access, const std::vector<Tensor>& tensors) {
  struct Stay {
    Occupant occupant;
    Occupancy* table = nullptr;

    explicit Stay(Access what) : occupant{std::move(what)} {}
    Stay(const Stay&) = delete;
    Stay& operator=(const Stay&) = delete;
    ~Stay() {
      if (table != &occupancy()) return;
      const std::lock_guard lock(table->mutex);
      table->of(occupant.access).remove(occupant);
    }
  };
  if (access.layout.size() == 0 || TOWLINE_WITHOUT(overlap_check_between_operations)) return nullptr;
  auto stay = std::make_shared<Stay>(std::move(access));
  Occupant& occupant = stay->occupant;
  occupant.footprints = footprints_of(occupant.access, tensors);
  Occupancy& table = occupancy();
  const std::lock_guard lock(table.mutex);
  check_apart(occupant, table.writers);
  if (occupant.access.writes) check_apart(occupant, table.readers);
  table.of(occupant.access).add(occupant);
  stay->table = &table;
  return stay;
}

}  // namespace towline
