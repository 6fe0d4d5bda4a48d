#include "protocol/relay_plan.h"

#include <algorithm>
#include <limits>
#include <map>

namespace towline::protocol {
namespace {

// A rank passes bytes on only once a few chunks have landed.
constexpr std::uint64_t kHopsInALag = 8;

// Each link that serves `width` hosts carries the item that often, and each level of the tree lags behind the
// last.
std::size_t best_width(std::size_t hosts, std::uint64_t bytes, std::uint64_t hop_bytes, std::size_t pushes) {
  const std::uint64_t lag = std::min(bytes, kHopsInALag * hop_bytes);
  std::size_t best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (std::size_t width = 1; width <= hosts; ++width) {
    std::size_t hops = 0;
    for (std::size_t last = hosts - 1; last >= width; last = last / width - 1) ++hops;
    const double cost = static_cast<double>(width * pushes) * static_cast<double>(bytes) +
                        static_cast<double>(hops * (width * lag + hop_bytes));
    if (cost < least) std::tie(best, least) = std::pair(width, cost);
  }
  return best;
}

}  // namespace

// A rank reads only from one that comes before it by host and then in the list. That order is the same for
// all senders, so two pushes of one content cannot wait for each other.
std::vector<std::optional<std::size_t>> plan_relays(const std::vector<std::uint64_t>& hosts,
                                                    std::uint64_t bytes, std::uint64_t hop_bytes,
                                                    std::size_t pushes) {
  std::vector<std::optional<std::size_t>> upstreams(hosts.size());
  std::map<std::uint64_t, std::size_t> firsts;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    if (hosts[rank] == 0) continue;
    if (const auto [first, is_new] = firsts.try_emplace(hosts[rank], rank); !is_new)
      upstreams[rank] = first->second;
  }
  const std::size_t width = best_width(firsts.size(), bytes, hop_bytes, pushes);
  std::vector<std::size_t> tree;
  for (const auto& [host, rank] : firsts) {
    if (tree.size() >= width) upstreams[rank] = tree[tree.size() / width - 1];
    tree.push_back(rank);
  }
  return upstreams;
}

}  // namespace towline::protocol
