// Keeps the shared pages of host pools from those who must not share them: forked children, and the users of
// cached content.
//
// A child would see what its parent later receives in a slot, and could change it. So it loses the pools at
// the fork. It gets copies of the smaller items in use at their old addresses, and faults on all the rest.
#pragma once

#include <memory>

#include "memory/range.h"

namespace towline::pool_mappings {

/// For as long as a pool is mapped. `file` is its memfd, or -1.
void add(Range addresses, int file);
void remove(Range addresses);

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
