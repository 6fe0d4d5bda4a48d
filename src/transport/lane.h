// A lane is a lasting connection on which a reader fetches chunks, and the source copies them out in order.
// Each answer ends in one byte that says whether the lease held. A chunk that is no longer wanted is still
// carried to its end, so that a cancel needs no new connection.
#pragma once

#include <memory>

#include "base/socket.h"
#include "memory/layout.h"
#include "memory/shared_memory.h"
#include "transport/gate.h"

namespace towline {

/// Memory that a lane may touch while its gate is open.
struct Guarded {
  const Layout& layout;
  Gate& gate;
};

/// How chunks cross a lane. Each end has one, used by one thread. A broken lane throws.
class Carrier {
 public:
  virtual ~Carrier() = default;

  /// The size of a fetch, and how many may be unanswered.
  virtual std::uint64_t chunk_bytes() const = 0;
  virtual std::size_t window() const = 0;

  /// The source's end: answers the next fetch.
  virtual void send(Guarded source, Range chunk) = 0;
  /// The reader's end: takes the next answer. False if the lease did not hold.
  virtual bool receive(Guarded destination, Range chunk) = 0;
};

/// The payload travels on the socket. Both arguments must outlive the carrier.
std::unique_ptr<Carrier> stream_carrier(const Socket& socket, const Signal& stop);

/// The payload travels through `ring`, which the source makes with `create_ring` and the reader maps.
std::unique_ptr<Carrier> ring_carrier(const Socket& socket, const Signal& stop,
                                      std::shared_ptr<SharedMemory> ring);
std::shared_ptr<SharedMemory> create_ring();

}  // namespace towline
