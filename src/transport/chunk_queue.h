#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "base/fair_queue.h"
#include "transport/right_of_way.h"
#include "transport/transfer.h"

namespace towline {

class ChunkQueue;
class Endpoint;

/// What a transport has worked out for a whole transfer.
struct TransferPlan {
  virtual ~TransferPlan() = default;
  /// The most for a chunk at that offset, where an endpoint would take `most`. A chunk has one route.
  virtual std::uint64_t chunk_bytes(std::uint64_t offset, std::uint64_t most) const = 0;
};

struct Chunk {
  wire::RequestId request = 0;
  std::shared_ptr<Transfer> transfer{};
  std::shared_ptr<const TransferPlan> plan{};
  /// An empty one follows the last byte of pages that were lent, and asks only whether the lease still holds.
  Range range{};
  /// Once the transfer has seemed about to miss its deadline, the bytes a second that it needs. Else zero.
  double needed_pace = 0;
  /// When it was asked for, and the session's bytes in flight then.
  Time asked_at{};
  std::uint64_t in_flight = 0;
};

/// A chunk that an endpoint is to fetch. If it is destroyed before it is completed, the chunk is asked for
/// again, so by then nothing may write to its range.
class ChunkRequest {
 public:
  ChunkRequest(ChunkRequest&& other) noexcept = default;
  ChunkRequest& operator=(ChunkRequest&& other) noexcept;
  ~ChunkRequest();

  const Chunk* operator->() const { return &chunk_.front(); }
  /// Runs `work`, which writes to the destination, if its gate is open. If it throws, the transfer ends.
  template <class Work>
  void write(const Work& work) const {
    Transfer& transfer = *chunk_.front().transfer;
    Outcome problem;
    if (const Gate::Pass pass{transfer.gate()}) problem = attempt(work);
    if (problem) transfer.end(problem);
  }
  /// Its last use, also if the transfer has been stopped. The caller must hold no pass and no lock.
  /// `must_yield` is the source's word that another of its readers goes first.
  void complete(wire::Answer answer, bool must_yield = false);

 private:
  friend class ChunkQueue;
  ChunkRequest(std::shared_ptr<ChunkQueue> queue, std::list<Chunk> chunk)
      : queue_(std::move(queue)), chunk_(std::move(chunk)) {}

  std::shared_ptr<ChunkQueue> queue_;
  /// Has one element, which can go back without an allocation.
  std::list<Chunk> chunk_;
};

/// What all sessions that a node reads from have in common.
struct Intake {
  /// Past this many, all sessions yield.
  static constexpr std::uint64_t kMostBytesInFlight = 256 * kMiB;

  std::atomic<std::uint64_t> bytes_in_flight = 0;
  RightOfWay right_of_way;
};

/// The transfers from one session's peer, which it shares out in chunks among that session's endpoints. Those
/// that cannot make their deadlines any more wait for all others. Thread-safe.
///
/// A session that yields keeps in flight only what it moves in a millisecond and two round trips. That takes
/// little of a link whose queues are full, and costs it little on any other.
class ChunkQueue : public std::enable_shared_from_this<ChunkQueue> {
 public:
  ChunkQueue(std::shared_ptr<Intake> intake, protocol::SessionId session,
             Transport transport = Transport::kAuto, Duration round_trip = {});

  /// Adds what is ready of a transfer. May be repeated when more is.
  void add(wire::RequestId request, std::shared_ptr<Transfer> transfer,
           std::shared_ptr<const TransferPlan> plan = nullptr);
  /// Posts as many chunks as the endpoint has room for.
  void feed(Endpoint& endpoint);
  /// Wakes an idle endpoint if a chunk waits.
  void wake_one();

  /// Whether a chunk waits or is under way.
  bool has_work() const;
  std::uint64_t chunks_completed() const;

 private:
  friend class ChunkRequest;
  using Transfers = FairQueue<Chunk>;

  /// Nothing if there is none, in which case an idle endpoint is remembered.
  std::list<Chunk> take(Endpoint& endpoint, std::uint64_t most);
  /// These four need the lock. `spent` takes what must not be released under it.
  std::uint64_t room(std::uint64_t most) const;
  std::optional<Chunk> claim(std::uint64_t most, Time now, std::list<Chunk>& spent);
  bool is_too_late(const Transfer& transfer, Time now) const;
  bool has_waiting() const { return !again_.empty() || !timely_.empty() || !late_.empty(); }
  /// Ends the flight of `flown`. If `next` is not empty, it is asked for next.
  void settle(const Chunk& flown, std::list<Chunk> next, std::optional<bool> must_yield);

  const std::shared_ptr<Intake> intake_;
  const protocol::SessionId session_;
  const Transport transport_;
  const Seconds yielding_window_;
  mutable std::mutex mutex_;
  Transfers timely_;
  Transfers late_;
  std::list<Chunk> again_;
  std::vector<std::weak_ptr<Endpoint>> idle_;
  std::uint64_t chunks_in_flight_ = 0;
  std::uint64_t bytes_in_flight_ = 0;
  std::uint64_t chunks_completed_ = 0;
  bool is_told_to_yield_ = false;
  bool is_yielding_ = false;

  /// While chunks were in flight.
  PaceMeter meter_;
  double best_pace_ = 0;
  /// Over TCP.
  Window window_;
};

}  // namespace towline
