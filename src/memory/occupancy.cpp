#include "memory/occupancy.h"

#include <atomic>
#include <mutex>

#include "base/error.h"
#include "base/per_process.h"
#include "base/safeguard.h"
#include "memory/overlap.h"

namespace towline {

struct Occupant {
  Range bounds() const { return use.layout.bounds(); }

  MemoryUse use;
  /// One contiguous tensor has none until it is indexed.
  std::vector<Footprint> footprints{};
  std::vector<OverlapIndex::Entry> entries{};
  /// Its place among the unindexed, while it has no entries.
  std::size_t place = 0;
  const void* table = nullptr;
  Occupant* next_departed = nullptr;
};

namespace {

// So many operations are told apart by their bounds alone, which is quicker than an index.
constexpr std::size_t kMostUnindexed = 64;
// Bounds what one newcomer has to index for others.
constexpr std::size_t kLargestBacklog = 1024;

// Either the readers or the writers. They are indexed only once a newcomer needs that, so a process that has
// some offers, or a few gets into separate buffers, pays for no index.
class Occupants {
 public:
  void add(Occupant& occupant) {
    if (unindexed_.size() == kLargestBacklog) index_all();
    occupant.place = unindexed_.size();
    unindexed_.push_back(&occupant);
  }

  void remove(const Occupant& occupant) {
    for (const OverlapIndex::Entry& entry : occupant.entries) index_.remove(entry);
    if (!occupant.entries.empty()) return;
    unindexed_.back()->place = occupant.place;
    unindexed_[occupant.place] = unindexed_.back();
    unindexed_.pop_back();
  }

  void check_apart(Occupant& newcomer) {
    const Range bounds = newcomer.bounds();
    const auto may_meet = [bounds](const Occupant* other) {
      return other->bounds().offset < bounds.end() && bounds.offset < other->bounds().end();
    };
    if (unindexed_.size() > kMostUnindexed || std::ranges::any_of(unindexed_, may_meet)) index_all();
    if (newcomer.footprints.empty()) refuse(newcomer, index_.find(bounds.offset, {bounds.length}));
    for (Footprint& footprint : newcomer.footprints) refuse(newcomer, index_.find(footprint));
  }

 private:
  void index_all() {
    while (!unindexed_.empty()) {
      Occupant& occupant = *unindexed_.back();
      if (occupant.footprints.empty()) {
        occupant.footprints.push_back({{{{occupant.bounds().offset, {occupant.bounds().length}}}}, {0}});
      }
      occupant.entries.resize(occupant.footprints.size());
      unindexed_.pop_back();
      for (std::size_t index = 0; index < occupant.entries.size(); ++index) {
        occupant.footprints[index].owner = &occupant;
        index_.add(occupant.footprints[index], occupant.entries[index]);
      }
    }
  }

  static void refuse(const Occupant& newcomer, const std::optional<OverlapIndex::Hit>& hit) {
    if (!hit) return;
    const auto name = [](const MemoryUse& use, std::size_t tensor) {
      return cat(use.writes ? "out" : "the source", " at ", place_of(use.manifest->tensors[tensor].name));
    };
    const MemoryUse& own = newcomer.use;
    const MemoryUse& other = static_cast<const Occupant*>(hit->other->owner)->use;
    fail(Code::kInvalidArgument, Reason::kOverlap, own.verb, ' ', quote(own.key), ": ",
         name(own, hit->tensor), " shares memory with ", name(other, hit->other_tensor), " of ", other.verb,
         ' ', quote(other.key), ", which has not ended",
         hint("wait for that operation, cancel it, or use other memory"));
  }

  std::vector<Occupant*> unindexed_;
  OverlapIndex index_;
};

struct Occupancy {
  std::mutex mutex;
  Occupants readers;
  Occupants writers;
  // Those that have ended while the mutex was taken. Whoever takes it next removes them.
  std::atomic<Occupant*> departed = nullptr;

  Occupants& of(const MemoryUse& use) { return use.writes ? writers : readers; }

  void remove(const Occupant* occupant) {
    of(occupant->use).remove(*occupant);
    delete occupant;
  }

  void remove_departed() {
    if (departed == nullptr) return;
    for (Occupant* next = departed.exchange(nullptr); next != nullptr;)
      remove(std::exchange(next, next->next_departed));
  }
};

Occupancy& occupancy() { return per_process<Occupancy>(); }

}  // namespace

void Vacate::operator()(Occupant* occupant) const {
  Occupancy& table = occupancy();
  if (occupant->table != &table) {
    delete occupant;
  } else if (const std::unique_lock lock(table.mutex, std::try_to_lock); lock) {
    table.remove(occupant);
    table.remove_departed();
  } else {
    while (!table.departed.compare_exchange_weak(occupant->next_departed, occupant)) {
    }
  }
}

Occupation occupy(MemoryUse use, const std::vector<Tensor>& tensors) {
  if (use.layout.size() == 0 || TOWLINE_WITHOUT(overlap_check_between_operations)) return nullptr;
  Occupation occupant(new Occupant{std::move(use)});
  const Layout& layout = occupant->use.layout;
  if (tensors.size() > 1 || tensors.front().pages || !layout.is_one_run()) {
    occupant->footprints = footprints_of(tensors, occupant->use.manifest->ties);
  }
  Occupancy& table = occupancy();
  const std::lock_guard lock(table.mutex);
  table.remove_departed();
  table.writers.check_apart(*occupant);
  if (occupant->use.writes) table.readers.check_apart(*occupant);
  table.of(occupant->use).add(*occupant);
  occupant->table = &table;
  return occupant;
}

}  // namespace towline
