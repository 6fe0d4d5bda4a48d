// Chunks over a data connection, which is a TCP stream or a Unix socket. The reader sends a Fetch for each,
// and the source answers in order, as docs/internals/wire-format.md says. A chunk that is no longer wanted is
// still carried to its end, so that a cancel needs no new connection.
#pragma once

#include "memory/copy_guard.h"
#include "net/connection.h"
#include "transport/endpoint.h"

namespace towline {

class StreamEndpoint : public Endpoint {
 public:
  /// The size of a chunk on the socket, and how many may be unanswered.
  static constexpr std::uint64_t kChunkBytes = kMiB;
  static constexpr std::size_t kWindow = 4;
  /// Small enough to stay in the cache between the source's write and the reader's read.
  static constexpr std::uint64_t kRingSlotBytes = 512 * kKiB;
  /// One to fill, one to empty, and one for the time that a wake-up takes.
  static constexpr std::size_t kRingSlots = 3;

  StreamEndpoint(net::Stream stream, std::shared_ptr<NodeResources> node, protocol::SessionId session,
                 std::shared_ptr<ChunkQueue> queue = nullptr)
      : Endpoint(std::move(node), session, std::move(queue)), connection_(std::move(stream), kFrameLimit) {}

  int fd() const final { return connection_.stream().fd(); }
  /// Others may use it until a worker has the endpoint.
  net::Connection& connection() { return connection_; }

 protected:
  net::Stream& stream() { return connection_.stream(); }
  bool is_local() const { return connection_.stream().is_local(); }
  /// For a transport that has messages of its own on the connection.
  virtual void on_message(wire::Message&& /*message*/) { malformed("a message came out of turn"); }
  /// Whether the socket may be given the addresses of a caller's memory.
  bool can_move_in_place(const Layout& layout) const {
    return !layout.needs_packing() && !(connection_.stream().is_encrypted() && copies_are_guarded());
  }
  /// Nothing if memory is gone, which a copy through a buffer then finds out in full.
  template <class Call>
  static std::optional<std::size_t> unless_gone(const Call& call) {
    try {
      return call();
    } catch (const Error& error) {
      if (error.reason() != Reason::kMemoryGone || TOWLINE_WITHOUT(connection_outlives_memory)) throw;
      return std::nullopt;
    }
  }

 private:
  static constexpr std::size_t kFrameLimit = 8 * kKiB;

  net::Connection connection_;
};

}  // namespace towline
