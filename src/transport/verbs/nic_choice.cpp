#include "transport/verbs/nic_choice.h"

#include <algorithm>

#include "base/safeguard.h"

namespace towline::verbs {
namespace {

using Chosen = NicChoice::Chosen;

constexpr std::uint8_t kLastResort = 8;
constexpr std::size_t kNicsOfAGpu = 2;

std::vector<Chosen> by_distance(std::span<const NicPlace> nics, const Place& memory) {
  std::vector<Chosen> all;
  for (std::size_t nic = 0; nic < nics.size(); ++nic) {
    const int extra = nics[nic].is_slow ? kLastResort : 0;
    all.push_back({nic, static_cast<std::uint8_t>(distance(nics[nic].place, memory) + extra)});
  }
  std::ranges::sort(all, {}, [](Chosen one) { return std::pair(one.distance, one.nic); });
  return all;
}

auto end_of_nearest(std::vector<Chosen>& all) {
  return std::ranges::find_if(all, [&](Chosen one) { return one.distance != all.front().distance; });
}

}  // namespace

NicChoice nics_for_host(std::span<const NicPlace> nics, const Place& memory, bool takes_all) {
  std::vector<Chosen> all = by_distance(nics, memory);
  if (const auto spare = end_of_nearest(all); !takes_all && spare != all.end())
    all.erase(spare + 1, all.end());
  return {std::move(all)};
}

NicChoice nics_for_gpu(std::span<const NicPlace> nics, const Gpu& gpu,
                       const std::function<Outcome(std::size_t nic)>& prove) {
  std::vector<Chosen> all = by_distance(nics, gpu.place);
  const auto is_ruled_out = [&](Chosen one) {
    if (!gpu.named.empty()) return std::ranges::count(gpu.named, fold(nics[one.nic].name)) == 0;
    return crosses_the_cpu(nics[one.nic].place, gpu.place) && !TOWLINE_WITHOUT(staying_off_the_cpu);
  };
  std::erase_if(all, is_ruled_out);
  if (all.empty() && !gpu.named.empty()) {
    return {.problem = make_error(Code::kUnavailable, "gpu_nics gives ", gpu.name, " no NIC that is in use",
                                  hint("towline doctor lists those"))};
  }
  if (all.empty()) {
    return {.problem =
                make_error(Code::kUnavailable, "the way from each NIC to ", gpu.name, " crosses the CPU",
                           hint("if one shares a PCI switch with it, or the way is known to be fast, name "
                                "that in gpu_nics (TOWLINE_GPU_NICS)"))};
  }
  for (Chosen& one : all) one.distance = gpu.named.empty() ? one.distance : 0;
  // Only NICs on the GPU's own switch are worth striping over.
  if (const auto end = end_of_nearest(all); all.front().distance > 0) {
    std::rotate(all.begin(), all.begin() + static_cast<std::ptrdiff_t>(gpu.turn) % (end - all.begin()), end);
    std::for_each(all.begin() + 1, all.end(), [](Chosen& one) { ++one.distance; });
  }
  NicChoice choice;
  for (const Chosen one : all) {
    if (choice.chosen.size() == std::max(kNicsOfAGpu, gpu.named.size())) break;
    const Outcome problem = prove(one.nic);
    if (!problem) choice.chosen.push_back(one);
    if (!choice.problem) choice.problem = problem;
  }
  return choice;
}

}  // namespace towline::verbs
