// Who reads a push from whom.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace towline::protocol {

/// For each rank, the one that it reads from, or nothing for the sender. `hosts` has zero for a rank that
/// takes no part, and must list the ranks in the order that all senders use. `hop_bytes` is what a link could
/// carry in the time that one more hop needs to start.
///
/// The first rank of each host serves the others there. The hosts form a tree whose width makes the last
/// arrive soonest: a chain for a large item, and no relay at all for one that is small.
/// With several `pushes` under way, each copy that the sender serves also delays the others.
std::vector<std::optional<std::size_t>> plan_relays(const std::vector<std::uint64_t>& hosts,
                                                    std::uint64_t bytes, std::uint64_t hop_bytes,
                                                    std::size_t pushes = 1);

}  // namespace towline::protocol
