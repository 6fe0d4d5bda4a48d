#include "memory/cuda/backing.h"

#include "memory/cuda/buffers.h"
#include "memory/cuda/own_memory.h"
#include "memory/cuda/resources.h"
#include "memory/cursor.h"

namespace towline::cuda {
namespace {

// Holding a buffer may retire the reservation that holds the ones before it, which takes another round.
constexpr int kMostRounds = 3;
constexpr std::uint64_t kMostSpelledRuns = 65536;

class BufferSearch {
 public:
  /// False if a part of it has no buffer on that GPU.
  bool cover(Range range, int device) {
    if (latest_.contains(range)) return true;
    for (std::uint64_t at = range.offset; at < range.end(); at = latest_.end()) {
      const auto next = by_end_.upper_bound(at);
      if (next != by_end_.end() && next->second.addresses.offset <= at) {
        latest_ = next->second.addresses;
      } else if (const std::optional<Range> own = own_memory_at(at)) {
        latest_ = *own;
      } else {
        const std::optional<Buffer> buffer = buffer_at(at);
        if (!buffer || buffer->device != device) return false;
        latest_ = by_end_.emplace(buffer->addresses.end(), *buffer).first->second.addresses;
      }
    }
    return true;
  }

  /// Whether a segment has fewer runs than there seem to be buffers from its first byte to its last.
  bool is_sparse(const Layout::Placed& placed) {
    return placed.strided != nullptr && cover({placed.extent.offset, 1}, placed.device) &&
           placed.payload.length / placed.strided->run < placed.extent.length / latest_.length;
  }

  Buffers finish() const {
    Buffers all;
    for (const auto& [end, buffer] : by_end_) all.push_back(buffer);
    return all;
  }

 private:
  std::map<std::uint64_t, Buffer> by_end_;
  Range latest_;
};

// The strides of a segment may step over addresses that have no pages, or over most of a large cache.
Buffers find_buffers(const Layout& layout) {
  BufferSearch search;
  layout.visit({0, layout.size()}, [&](const Layout::Placed& placed) {
    if (placed.device == kHost || (!search.is_sparse(placed) && search.cover(placed.extent, placed.device)))
      return;
    for (Cursor cursor(layout, placed.payload); cursor.left() > 0; cursor.skip(cursor.peek().length)) {
      const Range run{cursor.peek().address, cursor.peek().length};
      if (!search.cover(run, placed.device)) throw gpu_memory_gone(run);
    }
  });
  return search.finish();
}

std::uint64_t end_of(const Buffer& buffer) { return buffer.addresses.end(); }

// False if the two have different buffers at an address.
bool agree(const Buffers& one, const Buffers& other, Range addresses) {
  for (auto own = std::ranges::upper_bound(one, addresses.offset, {}, end_of);
       own != one.end() && own->addresses.offset < addresses.end(); ++own) {
    const auto theirs = std::ranges::upper_bound(other, own->addresses.offset, {}, end_of);
    if (theirs != other.end() && theirs->addresses.offset < own->addresses.end() && theirs->id != own->id)
      return false;
  }
  return true;
}

Buffers buffers_of_part(const Buffers& all, const Layout& layout, Range range) {
  if (all.size() <= 1 || range.length == layout.size()) return all;
  std::vector<bool> is_used(all.size());
  Range latest;
  layout.visit(range, [&](const Layout::Placed& placed) {
    const Range part = overlap_of(placed.payload, range);
    const Range addresses =
        placed.strided != nullptr
            ? placed.extent
            : Range{placed.extent.offset + part.offset - placed.payload.offset, part.length};
    if (latest.contains(addresses)) return;

    for (auto at = std::ranges::upper_bound(all, addresses.offset, {}, end_of);
         at != all.end() && at->addresses.offset < addresses.end(); ++at) {
      is_used[at - all.begin()] = true;
      latest = at->addresses;
    }
  });
  Buffers used;
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (is_used[index]) used.push_back(all[index]);
  }
  return used;
}

}  // namespace

std::shared_ptr<const Buffers> Backing::buffers() const {
  const std::lock_guard lock(mutex_);
  return buffers_;
}

std::shared_ptr<const Buffers> Backing::note(Buffers found) {
  const std::lock_guard lock(mutex_);
  if (!buffers_) buffers_ = std::make_shared<Buffers>(std::move(found));
  return buffers_;
}

void check_backing(const Layout& layout) {
  if (layout.backing() == nullptr) return;
  const std::shared_ptr<const Buffers> known = layout.backing()->buffers();
  known ? void(std::ranges::for_each(*known, check_current))
        : void(layout.backing()->note(find_buffers(layout)));
}

bool is_of_same_pages(const Export& exported, const Layout& layout) {
  if (!exported.buffers || TOWLINE_WITHOUT(same_pages_check)) return true;
  const std::shared_ptr<const Buffers> used =
      layout.backing() != nullptr ? layout.backing()->buffers() : nullptr;
  return !used || agree(*exported.buffers, *used, exported.addresses);
}

// A reservation that turns out to be stale must not be granted beside its successor, as a neighbour's mirror
// of it still has the old pages.
ExportMap share_backing(const Layout& layout) {
  const std::shared_ptr<const Buffers> buffers = layout.backing()->buffers();
  for (int round = 0; round < kMostRounds; ++round) {
    std::vector<ExportMap::Entry> shared;
    for (const Buffer& buffer : *buffers) {
      if (buffer.kind != Buffer::Kind::kMapped) continue;
      std::shared_ptr<Reservation> reservation = hold(buffer);
      if (reservation->can_share(buffer)) shared.push_back({buffer.addresses, std::move(reservation)});
    }
    const auto is_retired = [](const ExportMap::Entry& entry) { return entry.value->is_retired.load(); };
    if (std::ranges::none_of(shared, is_retired) || TOWLINE_WITHOUT(granting_one_generation))
      return ExportMap(std::move(shared));
  }
  return {};
}

Layout fitted_to(const Layout& layout, const ExportMap& shared) {
  bool is_cut = false;
  layout.visit({0, layout.size()}, [&](const Layout::Placed& placed) {
    const ExportMap::Entry* entry = placed.strided != nullptr ? shared.find(placed.extent) : nullptr;
    is_cut = is_cut || (entry != nullptr && !entry->range.contains(placed.extent));
  });
  return is_cut ? layout.as_runs(kMostSpelledRuns) : layout;
}

// Where no mirror can be had, the copy uses the program's own addresses.
Access::Access(const Layout& layout, Range range, const Until& until) {
  if (layout.backing() == nullptr) return;
  std::shared_ptr<const Buffers> all = layout.backing()->buffers();
  are_fresh_ = !all;
  if (are_fresh_) all = layout.backing()->note(find_buffers(layout));
  buffers_ = buffers_of_part(*all, layout, range);
  for (int round = 0; !TOWLINE_WITHOUT(mirroring_own_memory); ++round) {
    const Buffers missing = find_mirrors();
    if (missing.empty() || round == kMostRounds) return;
    are_fresh_ = false;
    const auto make = [missing] {
      for (const Buffer& buffer : missing) {
        hold(buffer)->mirror(buffer);
      }
    };
    run_aside(make, until);
  }
}

// A mirror counts for its whole reservation, so it must have all buffers that the copy needs of that.
Buffers Access::find_mirrors() {
  Buffers missing;
  std::vector<Shifts::Entry> entries;
  mirrors_.clear();
  for (auto first = buffers_.begin(); first != buffers_.end();) {
    const auto last = std::find_if(first, buffers_.end(), [&](const Buffer& buffer) {
      return buffer.reservation.offset != first->reservation.offset;
    });
    const std::shared_ptr<Reservation> holder =
        first->kind == Buffer::Kind::kMapped ? holder_of(*first) : nullptr;
    const std::shared_ptr<Mirror> mirror = holder ? holder->mirror() : nullptr;
    const auto is_there = [&](const Buffer& buffer) {
      return holder->find(buffer.addresses.offset, buffer.id) && mirror->has(buffer.addresses);
    };
    if (mirror && std::all_of(first, last, is_there)) {
      entries.push_back({mirror->original(), mirror->shifts()->entries().front().value});
      mirrors_.push_back(mirror);
    } else if (first->kind == Buffer::Kind::kMapped && (!holder || holder->can_mirror())) {
      missing.insert(missing.end(), first, last);
    }
    first = last;
  }
  shifts_ = Shifts(std::move(entries));
  return missing;
}

void Access::check_before() {
  if (!std::exchange(are_fresh_, false) && !TOWLINE_WITHOUT(check_before_a_launch))
    std::ranges::for_each(buffers_, check_current);
}

void Access::check_after() const {
  if (!mirrors_.empty() && !TOWLINE_WITHOUT(check_after_a_write))
    std::ranges::for_each(buffers_, check_current);
}

}  // namespace towline::cuda
