// Which NICs get keys to some memory. Each registration takes time, and tables on the NIC, so few do.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "transport/verbs/topology.h"

namespace towline::verbs {

struct NicPlace {
  std::string name;
  Place place;
  /// It is much slower than the others, as a management port is.
  bool is_slow = false;
};

struct NicChoice {
  struct Chosen {
    std::size_t nic;
    /// Transfers are striped over those with the least.
    std::uint8_t distance;
  };

  std::vector<Chosen> chosen{};
  /// Why a NIC that would have been chosen was not.
  Outcome problem{};
};

/// The nearest, and one spare; or all.
NicChoice nics_for_host(std::span<const NicPlace> nics, const Place& memory, bool takes_all);

struct Gpu {
  std::string name;
  Place place;
  /// GPUs that are all as near to the NICs take them in turn.
  std::size_t turn = 0;
  /// The NICs that the operator has named for it, in lower case.
  std::vector<std::string> named{};
};

/// The nearest NIC that passes `prove`, and one spare. None whose way to the GPU crosses the CPU, unless it
/// is named.
NicChoice nics_for_gpu(std::span<const NicPlace> nics, const Gpu& gpu,
                       const std::function<Outcome(std::size_t nic)>& prove);

}  // namespace towline::verbs
