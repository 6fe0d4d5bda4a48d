#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace towline {

/// How the bytes of a transfer have moved.
enum class Route : std::uint8_t {
  kInline,
  kMapped,
  kAttach,
  kCudaIpc,
  kCudaStaged,
  kRing,
  kRdma,
  kRdmaStaged,
  kStream
};

/// Their names in the statistics.
constexpr auto kRouteNames = std::to_array<std::string_view>(
    {"inline", "mapped", "attach", "cuda_ipc", "cuda_staged", "ring", "rdma", "rdma_staged", "stream"});

constexpr std::string_view name(Route route) { return kRouteNames.at(static_cast<std::size_t>(route)); }

}  // namespace towline
