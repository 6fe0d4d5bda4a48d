#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "towline/stats.h"
#include "transport/lease_board.h"
#include "transport/rdma/nic.h"
#include "transport/rdma/topology.h"

namespace towline::rdma {

/// Memory that a node's NICs know.
struct Enrolment {
  /// By NIC. One that could not register it has the distance `Reach::kNoKey`.
  std::vector<Key> keys{};
  std::vector<std::uint8_t> distances{};
  Rights access{};
  /// Why a NIC has no key.
  std::string problem{};

  /// For a part of it. `which` is `&Key::local` or `&Key::remote`.
  wire::Window window(Range addresses, std::uint32_t Key::* which) const;
};

struct MemoryKeys final : Export {
  using Export::Export;
  Enrolment enrolment;
  std::string problem;
};

/// The local keys of some exports, and the remote ones of a peer's, which are empty if they are of another
/// kind.
wire::Reach reach_of(const ExportSet& exports);
wire::Reach reach_of(const wire::RemoteKeys& keys);

/// A buffer of the node's own that its NICs know.
struct Buffer {
  std::shared_ptr<char> memory{};
  Enrolment enrolment{};

  Range addresses(Range part) const {
    return {reinterpret_cast<std::uint64_t>(memory.get()) + part.offset, part.length};
  }
  wire::Reach reach(Range part, std::uint32_t Key::* which) const {
    return {{enrolment.window(addresses(part), which)}, enrolment.distances};
  }
};

/// The NICs of one node. Any thread may use it, but all that registers memory may block.
class Fabric {
 public:
  /// Throws kUnavailable if no NIC can be used.
  Fabric(Nics nics, const LeaseBoard& board, const Options& options);

  const std::vector<std::shared_ptr<Nic>>& nics() const { return nics_; }
  /// The answer to a Survey.
  const wire::Ports& ports() const { return ports_; }
  /// Why other NICs are left out; empty if none is.
  const std::string& problems() const { return problems_; }

  /// These two throw kUnavailable if no NIC takes the memory. A buffer for a GPU is pinned host memory.
  Enrolment enrol(Range addresses, int device, Rights access) const;
  std::shared_ptr<MemoryKeys> register_memory(Range addresses, int device, bool lend) const;
  Buffer buffer(int device, std::uint64_t bytes, bool lend) const;

  void warn(const std::string& message) const;
  void report(Stats& stats) const;

  std::array<std::atomic<std::uint64_t>, wire::kMaxNics> bytes_read{};
  std::atomic<std::uint64_t> reads_abandoned = 0;
  std::atomic<std::uint64_t> pairs_fenced = 0;

 private:
  std::function<void(LogLevel, const std::string&)> log_;
  std::vector<std::shared_ptr<Nic>> nics_;
  std::vector<Place> places_;
  std::string problems_;
  std::shared_ptr<const SharedMemory> board_;
  std::vector<Key> board_keys_;
  wire::Ports ports_;
};

}  // namespace towline::rdma
