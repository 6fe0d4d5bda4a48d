#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/crypto.h"
#include "base/thread_pool.h"
#include "towline/stats.h"
#include "transport/lease_board.h"
#include "transport/staging_ring.h"
#include "transport/verbs/keys.h"
#include "transport/verbs/nic.h"
#include "transport/verbs/nic_choice.h"

namespace towline::verbs {

struct Rail;

/// Memory that a node's NICs know.
struct MemoryKeys final : Export {
  using Export::Export;

  /// With the keys that this node's READs write with.
  wire::RemoteRegion for_writing() const {
    return {addresses, id, static_cast<std::uint8_t>(kind), local_bytes};
  }

  std::string local_bytes;
  std::vector<Registration> registrations;
  /// Why a NIC has no key.
  std::string problem;
};

/// The NICs of one node, and what all its peers share of them. Any thread may use it.
class Fabric {
 public:
  /// Past the first many queue pairs, the node is crowded. Past the second, it makes no more.
  static constexpr std::size_t kManyPairs = 1024;
  static constexpr std::size_t kMostPairs = 4096;
  /// The largest packet. A switch with a smaller MTU than the ports would let a single word through.
  static constexpr std::uint64_t kProbeBytes = 4096;

  /// What the rails of all peers share, as they do the NICs' completion queues. For their worker alone.
  struct RailIndex {
    /// Those that may post, by the place that the tags of their chains name.
    std::vector<Rail*> by_place = std::vector<Rail*>(kMostPairs);
    std::array<std::size_t, wire::kMaxNics> unfinished_reads{};
    std::array<std::uint64_t, wire::kMaxNics> unfinished_bytes{};
    std::uint64_t last_id = 0;
  };

  /// Throws kUnavailable if no NIC can be used.
  Fabric(Nics nics, const LeaseBoard& board, const Options& options, std::size_t many_pairs = kManyPairs);
  ~Fabric();

  Nic& nic(std::size_t number) const { return *nics_.at(number); }
  /// The answer to a Survey.
  const wire::Ports& ports() const { return ports_; }
  /// Why other NICs are left out; empty if none is.
  const std::string& problems() const { return problems_; }
  /// Where words of peers' boards land: one for each chain of each place, and then a probe's bytes.
  const wire::RemoteRegion& inbox() const { return inbox_; }

  /// These block, and throw kUnavailable. The first succeeds if one NIC takes the memory.
  std::shared_ptr<MemoryKeys> register_memory(Range addresses, int device, bool lend) const;
  /// Repeats the proofs that have failed and are due. Returns how many have passed so far after a failure.
  std::uint64_t prove_again() const;
  /// A ring for the bytes of `device`: on that GPU if NICs reach it there, and otherwise on the host.
  StagingRing::Memory make_ring(std::uint64_t bytes, int device, bool on_host, bool lend) const;
  std::shared_ptr<QueuePair> create_pair(std::size_t nic, Nic::Role role) const;
  bool is_crowded() const { return pairs() > many_pairs_; }
  std::size_t pairs() const { return *pairs_; }

  /// On RoCE the kernel takes a second to find that it has no route. So connecting has threads of its own,
  /// and holds up neither a copy nor a fence.
  ThreadPool& connecting() { return *connecting_; }
  ThreadPool& fencing() { return *fencing_; }

  /// Longer than a NIC tries to get an answer.
  Duration longest_silence() const { return longest_silence_; }
  bool has(const std::string& nic) const;

  /// Logs trouble. `fallback` is the slow path that is sure to follow from it, if there is one.
  void warn(Fallback fallback, const std::string& message) const;
  void report(Stats& stats) const;

  /// The node's, which sets it before any other use.
  std::shared_ptr<Fallbacks> fallbacks = std::make_shared<Fallbacks>();
  RailIndex rails;
  std::array<std::atomic<std::uint64_t>, wire::kMaxNics> bytes_read{};
  std::atomic<std::uint64_t> reads_abandoned = 0;
  std::atomic<std::uint64_t> pairs_fenced = 0;
  std::atomic<bool> is_replaced = false;
  /// Whether a warning has said that NICs do not reach some GPU memory.
  mutable std::atomic<bool> has_told_of_gpudirect = false;

 private:
  /// A failure, which is not tried again for a while.
  struct Setback {
    Outcome problem{};
    Time retry_at{};
    unsigned failures = 0;
  };

  std::shared_ptr<MemoryKeys> register_with(const NicChoice& choice, Range addresses, int device,
                                            bool lend) const;
  void add_keys(MemoryKeys& keys, const NicChoice& choice, Rights rights) const;
  /// Needs `proving_`.
  Outcome prove(int device, std::size_t nic) const;
  NicChoice choose_for_gpu(int device) const;
  StagingRing::Memory make_host_ring(std::uint64_t bytes, int device, bool lend) const;

  const std::function<void(LogLevel, const std::string&)> log_;
  const std::uint64_t id_ = random_id();
  const std::size_t many_pairs_;
  const std::shared_ptr<std::atomic<std::size_t>> pairs_ = std::make_shared<std::atomic<std::size_t>>();
  std::vector<std::shared_ptr<Nic>> nics_;
  std::vector<NicPlace> places_;
  const std::vector<std::string> gpu_nics_;
  const Duration longest_silence_;
  mutable std::mutex proving_;
  /// By GPU and NIC. A proof that has passed is never repeated.
  mutable std::map<std::pair<int, std::size_t>, Setback> proofs_;
  mutable std::atomic<std::uint64_t> mended_proofs_ = 0;
  mutable std::mutex mutex_;
  /// By the device that a ring was to lie on.
  mutable std::map<int, Setback> ring_setbacks_;
  std::string problems_;
  const std::shared_ptr<const SharedMemory> board_;
  const std::shared_ptr<char> inbox_memory_;
  std::vector<Registration> registrations_;
  wire::Ports ports_;
  wire::RemoteRegion inbox_;
  Threads threads_;
  const std::shared_ptr<ThreadPool> connecting_;
  const std::shared_ptr<ThreadPool> fencing_;
};

inline StagingRing::Make ring_maker(std::shared_ptr<const Fabric> fabric, int device, bool on_host,
                                    bool lend) {
  return [=, fabric = std::move(fabric)](std::uint64_t bytes) {
    return fabric->make_ring(bytes, device, on_host, lend);
  };
}

}  // namespace towline::verbs
