#include "transport/verbs/rail.h"

#include <algorithm>
#include <bitset>

namespace towline::verbs {
namespace {

// A guess, as masks do not travel: 24 bits of an IPv4 address, or 64 of any other.
bool share_a_subnet(const wire::Gid& one, const wire::Gid& other) {
  const bool is_ipv4 = one[0] == 0 && one[10] == 0xFF && one[11] == 0xFF;
  return std::equal(one.begin(), one.begin() + (is_ipv4 ? 15 : 8), other.begin());
}

}  // namespace

std::optional<unsigned> Distances::of(const Rail& rail) const {
  if (near.at(rail.near) == kNoKey || far.at(rail.far) == kNoKey) return std::nullopt;
  return near.at(rail.near) + far.at(rail.far);
}

std::vector<Rail> rails_between(const std::vector<wire::Port>& near, const std::vector<wire::Port>& far) {
  std::vector<Rail> rails;
  for (std::size_t here = 0; here < near.size(); ++here) {
    for (std::size_t there = 0; there < far.size(); ++there) {
      if (near[here].is_ethernet != far[there].is_ethernet) continue;
      rails.push_back(
          {.near = static_cast<std::uint8_t>(here),
           .far = static_cast<std::uint8_t>(there),
           .name = cat(printable(far[there].name, 64), " to ", near[here].name),
           .rank = (share_a_subnet(near[here].gid, far[there].gid) ? 0U : 2U) + (here == there ? 0U : 1U)});
    }
  }
  std::ranges::sort(rails, {}, [](const Rail& rail) { return std::tuple(rail.rank, rail.near, rail.far); });
  return rails;
}

std::vector<Rail*> best_of(const std::vector<Rail*>& candidates, const Distances& distances) {
  std::optional<unsigned> least;
  for (const Rail* rail : candidates) {
    if (const auto cost = distances.of(*rail); cost && (!least || *cost < *least)) least = cost;
  }
  std::bitset<wire::kMaxNics> near;
  std::bitset<wire::kMaxNics> far;
  std::vector<Rail*> chosen;
  for (Rail* rail : candidates) {
    if (!least || distances.of(*rail) != least || near[rail->near] || far[rail->far]) continue;
    near.set(rail->near);
    far.set(rail->far);
    chosen.push_back(rail);
  }
  return chosen;
}

}  // namespace towline::verbs
