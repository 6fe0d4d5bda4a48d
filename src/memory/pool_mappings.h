// The mappings of host pools: each pool's own, those that make scattered slots contiguous, and the private
// ones of cached content.
//
// A forked child would see what its parent later receives in a slot, and could change it. So it loses the
// pools at the fork. It gets copies of the smaller items in use at their old addresses, and faults on all the
// rest.
#pragma once

#include <memory>
#include <vector>

#include "memory/slot.h"

namespace towline::pool_mappings {

/// For as long as a pool is mapped. `file` is its memfd, or -1.
void add(Range addresses, int file);
void remove(Range addresses);

/// Maps extents of a pool side by side, with a system call for each. Throws kUnavailable.
std::shared_ptr<char> map_side_by_side(Range pool, const Extents& extents);
/// False if `extents_under` would find nothing. It takes no lock.
bool has_side_by_side();
/// Where `bytes` lie in the pool's own mapping, if they are in one of those and in at most so many pieces.
/// Otherwise nothing.
std::vector<Range> extents_under(Range pool, Range bytes, std::size_t most = ~std::size_t{0});

/// A writable view of `bytes` whose changes nobody else sees. `owner` must keep `bytes` as they are, and the
/// result holds it. Large ranges of a pool are mapped copy-on-write, and anything else is copied.
std::shared_ptr<char> private_view(Range bytes, std::shared_ptr<void> owner);

/// Asks that a child that is forked while `owner` lives gets a copy of `bytes`.
void keep_across_forks(Range bytes, const std::shared_ptr<void>& owner);

/// True in a child that has not been given all that was asked for.
bool has_lost_memory();
/// True in the parent of such a child, until its next fork.
bool has_withheld_memory();

}  // namespace towline::pool_mappings
