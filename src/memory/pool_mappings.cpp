#include "memory/pool_mappings.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <vector>

#include "base/error.h"
#include "base/threads.h"

namespace towline::pool_mappings {
namespace {

// Up to here, a copy is quicker than a mapping and its page faults.
constexpr std::uint64_t kLargestCopiedView = 64 * kKiB;
// The kernel allows a process 65,530 mappings by default, and most belong to the host program.
constexpr std::size_t kMostPrivateMappings = 8192;
// Unmapping more than this takes longer than starting a thread for it.
constexpr std::uint64_t kLargestQuickUnmap = 4 * kMiB;
// These bound the time and the memory that a fork takes, whatever the pools hold.
constexpr std::uint64_t kMostForkedBytes = 32 * kMiB;
constexpr std::size_t kMostForkedItems = 4096;
constexpr std::align_val_t kViewAlignment{256};

struct PoolMapping {
  Range addresses;
  /// -1 if it cannot be mapped again.
  int file = -1;
  /// Where that file's own mapping starts, and which of its ranges this one shows.
  std::uint64_t pool = 0;
  Extents extents{};
};

struct ItemInUse {
  Range bytes;
  std::weak_ptr<void> owner;
};

struct MappingTable {
  std::mutex mutex;
  std::map<std::uint64_t, PoolMapping> mappings;
  std::vector<ItemInUse> items;
  std::size_t prune_at = 0;
  std::size_t private_mappings = 0;

  /// During a fork: the pages that the child gets, and their copies, back to back.
  std::vector<Range> forked;
  char* copies = nullptr;
  std::uint64_t copied_bytes = 0;
  bool is_incomplete = false;

  const PoolMapping* holder_of(Range bytes) const {
    const auto next = mappings.upper_bound(bytes.offset);
    const PoolMapping* found = next == mappings.begin() ? nullptr : &std::prev(next)->second;
    return found != nullptr && found->addresses.contains(bytes) ? found : nullptr;
  }

  void prune() {
    std::erase_if(items, [](const ItemInUse& item) { return item.owner.expired(); });
    prune_at = 2 * items.size() + 16;
  }
};

std::atomic<bool> lost_memory = false;
std::atomic<std::size_t> side_by_side_count = 0;

MappingTable& mapping_table();

char* pointer_to(Range range) { return reinterpret_cast<char*>(range.offset); }

// The smallest first, so that one large item does not crowd out the others.
void choose_forked_pages(MappingTable& table) {
  table.prune();
  std::vector<std::pair<std::uint64_t, std::uint64_t>> by_size;
  for (const ItemInUse& item : table.items) {
    const Range pages = pages_around(item.bytes);
    if (table.holder_of(item.bytes) != nullptr) by_size.emplace_back(pages.length, pages.offset);
  }
  std::ranges::sort(by_size);
  by_size.erase(std::unique(by_size.begin(), by_size.end()), by_size.end());
  for (const auto& [length, offset] : by_size) {
    if (table.forked.size() == kMostForkedItems || table.copied_bytes + length > kMostForkedBytes) break;
    table.forked.push_back({offset, length});
    table.copied_bytes += length;
  }
  table.is_incomplete = table.forked.size() < by_size.size();
}

// The parent copies, as it may reuse a slot before the child has run at all.
void copy_for_child() {
  MappingTable& table = mapping_table();
  table.mutex.lock();
  choose_forked_pages(table);
  if (table.forked.empty()) return;
  void* copies =
      ::mmap(nullptr, table.copied_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copies == MAP_FAILED) {
    table.forked.clear();
    table.is_incomplete = true;
    return;
  }
  char* next = table.copies = static_cast<char*>(copies);
  for (const Range pages : table.forked) {
    std::memcpy(next, pointer_to(pages), pages.length);
    next += pages.length;
  }
}

void end_fork(MappingTable& table) {
  table.forked.clear();
  table.copies = nullptr;
  table.copied_bytes = 0;
  table.mutex.unlock();
}

void drop_copies_in_parent() {
  MappingTable& table = mapping_table();
  if (table.copies != nullptr) ::munmap(table.copies, table.copied_bytes);
  end_fork(table);
}

// The addresses stay taken. Otherwise the child's next mapping could show through an inherited pointer.
void replace_pools_in_child() {
  MappingTable& table = mapping_table();
  for (const auto& [start, mapping] : table.mappings) {
    if (::mmap(pointer_to(mapping.addresses), mapping.addresses.length, PROT_NONE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
      ::mprotect(pointer_to(mapping.addresses), mapping.addresses.length, PROT_NONE);
    }
  }
  char* next = table.copies;
  for (const Range pages : table.forked) {
    if (::mremap(next, pages.length, pages.length, MREMAP_MAYMOVE | MREMAP_FIXED, pointer_to(pages)) ==
        MAP_FAILED) {
      table.is_incomplete = true;
    }
    next += pages.length;
  }
  if (table.is_incomplete) lost_memory = true;
  table.mappings.clear();
  table.items.clear();
  end_fork(table);
}

MappingTable& mapping_table() {
  // Never destroyed: threads may outlive the destructors of statics.
  static MappingTable* const table = [] {
    ::pthread_atfork(copy_for_child, drop_copies_in_parent, replace_pools_in_child);
    return new MappingTable;
  }();
  return *table;
}

// Addresses that nothing else gets, and that a fork knows of. Empty if there are none.
Range reserve_addresses(MappingTable& table, std::uint64_t length, PoolMapping mapping) {
  void* start = ::mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return {};
  mapping.addresses = {reinterpret_cast<std::uint64_t>(start), length};
  return table.mappings.emplace(mapping.addresses.offset, std::move(mapping)).first->second.addresses;
}

// No child may inherit what the table has forgotten.
void unmap(Range addresses, std::size_t private_mappings) {
  ::madvise(pointer_to(addresses), addresses.length, MADV_DONTFORK);
  {
    const std::lock_guard lock(mapping_table().mutex);
    mapping_table().mappings.erase(addresses.offset);
    mapping_table().private_mappings -= private_mappings;
  }
  ::munmap(pointer_to(addresses), addresses.length);
}

// Null if the pages are not to be had that way. The deleter lets go of `owner` itself, as a weak pointer
// keeps a deleter alive.
std::shared_ptr<char> map_copy_on_write(Range bytes, const std::shared_ptr<void>& owner) {
  MappingTable& table = mapping_table();
  std::unique_lock lock(table.mutex);
  const PoolMapping* holder = table.holder_of(bytes);
  if (holder == nullptr || holder->file < 0) return nullptr;
  const int file = holder->file;
  const Range pages = pages_around(bytes);
  const auto extents = holder->extents.under({pages.offset - holder->addresses.offset, pages.length});
  if (table.private_mappings + extents.size() > kMostPrivateMappings) return nullptr;
  const Range mapped = reserve_addresses(table, pages.length, {});
  if (mapped.length == 0) return nullptr;
  table.private_mappings += extents.size();
  lock.unlock();

  std::shared_ptr<char> view(pointer_to(mapped) + (bytes.offset - pages.offset),
                             [mapped, count = extents.size(), held = owner](char* /*same*/) mutable {
                               unmap(mapped, count);
                               held.reset();
                             });
  char* next = pointer_to(mapped);
  for (const Range extent : extents) {
    if (::mmap(next, extent.length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED, file,
               static_cast<off_t>(extent.offset)) == MAP_FAILED) {
      return nullptr;
    }
    next += extent.length;
  }
  keep_across_forks(mapped, view);
  return view;
}

}  // namespace

void add(Range addresses, int file) {
  const std::lock_guard lock(mapping_table().mutex);
  mapping_table().mappings.emplace(
      addresses.offset, PoolMapping{addresses, file, addresses.offset, Extents({{0, addresses.length}})});
}

void remove(Range addresses) {
  const std::lock_guard lock(mapping_table().mutex);
  mapping_table().mappings.erase(addresses.offset);
}

// The pool's file is sealed against new writable mappings, but mremap may still repeat the one that it has.
std::shared_ptr<char> map_side_by_side(Range pool, const Extents& extents) {
  const auto refuse = [&] {
    fail(Code::kUnavailable, Reason::kOutOfResources, "cannot map the item's ", extents.ranges().size(),
         " pieces of the pool: ", errno_text(errno), hint("raise vm.max_map_count, or ulimit -v"));
  };
  MappingTable& table = mapping_table();
  std::unique_lock lock(table.mutex);
  const Range mapped = reserve_addresses(table, extents.length(),
                                         {{}, table.mappings.at(pool.offset).file, pool.offset, extents});
  if (mapped.length == 0) refuse();
  lock.unlock();

  ++side_by_side_count;
  std::shared_ptr<char> view(pointer_to(mapped), [mapped](char* /*same*/) {
    unmap(mapped, 0);
    --side_by_side_count;
  });
  char* next = view.get();
  for (const Range extent : extents.ranges()) {
    if (::mremap(pointer_to(pool) + extent.offset, 0, extent.length, MREMAP_MAYMOVE | MREMAP_FIXED, next) ==
        MAP_FAILED) {
      refuse();
    }
    next += extent.length;
  }
  if (mapped.length <= kLargestQuickUnmap) return view;
  // The last holder may be an eviction, under a node's lock.
  return {pointer_to(mapped), [view](char* /*same*/) mutable { release_in_background(std::move(view)); }};
}

bool has_side_by_side() { return side_by_side_count.load(std::memory_order_relaxed) > 0; }

std::vector<Range> extents_under(Range pool, Range bytes, std::size_t most) {
  if (pool.contains(bytes)) return {};
  const std::lock_guard lock(mapping_table().mutex);
  const PoolMapping* holder = mapping_table().holder_of(bytes);
  if (holder == nullptr || holder->pool != pool.offset) return {};
  std::vector<Range> extents =
      holder->extents.under({bytes.offset - holder->addresses.offset, bytes.length}, most);
  for (Range& extent : extents) extent.offset += pool.offset;
  return extents;
}

std::shared_ptr<char> private_view(Range bytes, std::shared_ptr<void> owner) {
  if (auto view = bytes.length > kLargestCopiedView ? map_copy_on_write(bytes, owner) : nullptr) return view;
  auto* copy = static_cast<char*>(::operator new(bytes.length, kViewAlignment));
  std::memcpy(copy, pointer_to(bytes), bytes.length);
  return {copy, [owner = std::move(owner)](char* same) mutable {
            ::operator delete(same, kViewAlignment);
            owner.reset();
          }};
}

void keep_across_forks(Range bytes, const std::shared_ptr<void>& owner) {
  if (bytes.length == 0) return;
  MappingTable& table = mapping_table();
  const std::lock_guard lock(table.mutex);
  // The tensors of an item come one after another, and lie in that order in their slot.
  ItemInUse* last = table.items.empty() ? nullptr : &table.items.back();
  if (last != nullptr && !last->owner.owner_before(owner) && !owner.owner_before(last->owner) &&
      bytes.offset >= last->bytes.offset) {
    last->bytes.length = std::max(last->bytes.length, bytes.offset + bytes.length - last->bytes.offset);
    return;
  }
  if (table.items.size() >= table.prune_at) table.prune();
  table.items.push_back({bytes, owner});
}

bool has_lost_memory() { return lost_memory.load(std::memory_order_relaxed); }

bool has_withheld_memory() {
  const std::lock_guard lock(mapping_table().mutex);
  return mapping_table().is_incomplete;
}

}  // namespace towline::pool_mappings
