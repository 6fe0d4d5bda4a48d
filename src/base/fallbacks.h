#pragma once

#include <array>
#include <mutex>
#include <string>
#include <string_view>

#include "towline/stats.h"

namespace towline {

/// The ways in which a transfer can be slower than the hardware allows. The numbers travel.
enum class Fallback : std::uint8_t {
  kNone,
  kTcpOnOneHost,
  kTcpInsteadOfRdma,
  kExtraHostCopy,
  kRdmaStaged,
  kExtraGpuCopy,
  kGpuThroughHost,
};

/// The bytes that a node has received by each fallback, and why. Thread-safe.
class Fallbacks {
 public:
  /// Keeps the text of a warning that names the cause and the cure.
  void explain(Fallback fallback, std::string warning) {
    const std::lock_guard lock(mutex_);
    at(fallback).detail = std::move(warning);
  }

  /// False if no warning has explained it yet.
  bool count(Fallback fallback, std::uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    at(fallback).bytes += bytes;
    return !at(fallback).detail.empty();
  }

  void report(Stats& stats) const {
    const std::lock_guard lock(mutex_);
    for (std::size_t index = 1; index < kNames.size(); ++index)
      stats.fallbacks[std::string(kNames.at(index))] = all_.at(index);
  }

 private:
  static constexpr auto kNames =
      std::to_array<std::string_view>({"", "tcp_on_one_host", "tcp_instead_of_rdma", "extra_host_copy",
                                       "rdma_staged", "extra_gpu_copy", "gpu_through_host"});

  FallbackStats& at(Fallback fallback) { return all_.at(static_cast<std::size_t>(fallback)); }

  mutable std::mutex mutex_;
  std::array<FallbackStats, kNames.size()> all_;
};

}  // namespace towline
