#pragma once

#include "towline/options.h"

namespace towline {

constexpr unsigned kMaxStreams = 16;
/// These two keep a list of ranks small enough for a handshake.
constexpr std::size_t kMaxRanks = 1024;
constexpr std::size_t kMaxRankBytes = 32768;

/// The addresses in their canonical form. Throws kInvalidArgument.
std::vector<std::string> checked_ranks(const std::vector<std::string>& addresses);
/// The same check for a peer's ranks, each of which will be dialled. Throws kRefused.
void check_roster(const std::vector<std::string>& ranks);

/// Checks every option, reads `token_file` into `token`, and replaces the options that are left to the node
/// (`threads`, `streams`) by its choice.
Options resolved(Options options);

/// Whether the kernel, and not a token, says who gets in. The options must be resolved.
inline bool admits_by_user(const Options& options) {
  return options.token.empty() && !options.allow_anonymous;
}

inline bool allows_shm(const Options& options) {
  return options.transport == Transport::kAuto || options.transport == Transport::kShm;
}

inline bool allows_rdma(const Options& options) {
  return options.transport == Transport::kAuto || options.transport == Transport::kRdma;
}

/// A CUDA ordinal or `kHost`; nothing for "cuda", which means the GPU in use. Throws kInvalidArgument.
std::optional<int> parse_device(std::string_view text);
std::string name_of_device(int device);

struct GpuNic {
  /// An ordinal, or a PCI address such as "0000:3b:00.0".
  std::string gpu;
  /// In lower case.
  std::string nic;
};
/// One entry of `gpu_nics`. Throws kInvalidArgument.
GpuNic parse_gpu_nic(std::string_view entry);

}  // namespace towline
