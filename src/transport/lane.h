// A lane is a lasting connection on which a reader fetches chunks, and the source copies them out in order.
// Each answer ends in one byte, a `wire::Answer`. A chunk that is no longer wanted is still
// carried to its end, so that a cancel needs no new connection.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/safeguard.h"
#include "memory/layout.h"
#include "transport/blocking_stream.h"
#include "transport/errands.h"
#include "transport/lease_board.h"
#include "transport/transfer.h"
#include "wire/messages.h"

namespace towline {

/// Memory that a lane may touch while its gate is open.
struct Guarded {
  const Layout& layout;
  Gate& gate;
  /// Hears why a GPU could not copy. That ends one transfer, and not the lane.
  std::function<void(const Error&)> on_failure;

  /// Runs `work` if the gate is open.
  template <class Work>
  wire::Answer touch(const Work& work) const {
    Outcome problem;
    if (const Gate::Pass pass{gate}) {
      problem = attempt(work);
    } else {
      return wire::Answer::kLeaseEnded;
    }
    if (problem) on_failure(*problem);
    return problem ? wire::Answer::kUnreadable : wire::Answer::kHeld;
  }
};

inline Guarded destination_of(Transfer& transfer) {
  return {transfer.destination(), transfer.gate(), [&transfer](const Error& why) { transfer.end(why); }};
}

/// For a chunk that the source has answered. True if its bytes count.
inline bool accept(Transfer& transfer, wire::Answer answer) {
  if (TOWLINE_WITHOUT(chunk_answer_check)) answer = wire::Answer::kHeld;
  if (answer == wire::Answer::kLent) {
    transfer.note_lent_pages();
    answer = wire::Answer::kHeld;
  }
  if (answer != wire::Answer::kHeld && answer != wire::Answer::kUnreadable) transfer.end(lease_ended());
  return answer == wire::Answer::kHeld && !transfer.gate().is_closed();
}

/// How chunks cross a lane. Each end has one, used by one thread. A broken lane throws.
class Carrier {
 public:
  virtual ~Carrier() = default;

  /// The size of a fetch, and how many may be unanswered.
  virtual std::uint64_t chunk_bytes() const = 0;
  virtual std::size_t window() const = 0;

  /// The reader's end: adds what this carrier has to say to a fetch that is about to be sent.
  virtual void annotate(wire::Fetch& /*fetch*/, const Layout& /*destination*/) const {}
  /// The source's end: answers the next fetch.
  virtual void send(const Guarded& source, const wire::Fetch& fetch) = 0;
  /// The source's end has answered all. May wait for more, so as to give memory back if none comes.
  virtual void rest() {}
  /// The reader's end: takes the next answer.
  virtual wire::Answer receive(const Guarded& destination, const wire::Fetch& fetch) = 0;
};

/// The source's end of one lane.
struct LaneSource {
  /// The source of a request's chunk. Its gate is closed unless that is lent to the lane's session.
  using Find = std::function<std::shared_ptr<const Guarded>(wire::RequestId, Range chunk)>;

  /// Called on the lane's thread, once it has its socket. Both arguments outlive the carrier.
  std::function<std::unique_ptr<Carrier>(const BlockingStream&, const Signal& stop)> carrier;
  /// Sent to the reader as the lane opens, on a Unix socket.
  std::vector<int> files{};
  /// Answers the questions that a transport asks beside Fetch, if it has any.
  std::function<wire::Message(const wire::Message& question, const Find&)> answer{};
};

/// Runs a session's errands on one lane. It returns only by throwing, with kCancelled once it is stopped.
using Fetcher = std::function<void(Errands&)>;
/// The reader's end of one lane, given its socket and the source's files. Called on the lane's thread.
using LaneReader =
    std::function<Fetcher(const BlockingStream&, const std::vector<Fd>& files, const Signal& stop)>;

/// Asks for each chunk with a Fetch, and keeps the carrier's window full.
Fetcher fetcher_of(std::shared_ptr<Carrier> carrier, const BlockingStream& socket, const Signal& stop);

}  // namespace towline
