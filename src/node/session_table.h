#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "node/data_connections.h"
#include "node/progress_poller.h"
#include "transport/shm/local_peer.h"

namespace towline {

/// All that the network holds for one session.
struct Session {
  Session(Peer its_peer, net::Stream stream, NetworkContext& context, DataConnections::Owner& owner)
      : peer(std::move(its_peer)),
        connection(std::make_shared<net::Connection>(std::move(stream), wire::kMaxFrame)),
        data(context, owner, peer, wire::Purpose::kStream) {}

  /// For an operator: how bytes move, and why not in a faster way.
  std::string findings() const;

  Peer peer;
  /// Shared with a thread that decodes a large frame in its buffer.
  const std::shared_ptr<net::Connection> connection;
  DataConnections data;
  /// On one host, those for GPU memory, from their first use.
  std::map<wire::Purpose, DataConnections> more_data;
  /// An acceptor has these three only once the peer has introduced itself; the last only on one host.
  bool can_read = false;
  std::uint64_t incarnation = 0;
  std::optional<LocalPeer> local_peer;
  bool has_introduced_itself = false;
  /// The messages that have come, but for heartbeats.
  std::uint64_t traffic = 0;

  /// Nothing is read from it.
  bool is_paused = false;
  bool is_unflushed = false;
  bool awaits_room = false;
  /// Whether it has queued what may not wait, since the last flush.
  bool is_urgent = false;
};

/// The open sessions, and the watch on their sockets. A session's id is never used again, and its low bits
/// are its place in the table, so what every small call needs takes no search and no allocation. Not
/// thread-safe.
class SessionTable {
 public:
  /// No session has a lower id.
  static constexpr protocol::SessionId kFirstId = 1U << 24U;

  explicit SessionTable(ProgressPoller& progress) : progress_(progress) {}

  /// Gives the peer its id. Takes the stream unless it cannot be watched.
  Session& add(Peer peer, net::Stream& stream, NetworkContext& context, DataConnections::Owner& owner);
  /// After sending what can be sent.
  void remove(Session& session);

  /// These are null if there is none.
  Session* find(protocol::SessionId id) const {
    Session* session = at_place(id % kFirstId);
    return session != nullptr && session->peer.session == id ? session : nullptr;
  }
  Session* find_accepted(std::uint64_t ticket) const;
  Session* at_place(std::size_t place) const {
    return place < places_.size() ? places_[place].get() : nullptr;
  }
  std::size_t places() const { return places_.size(); }

  /// The next `flush` looks at it.
  void touch(Session& session) {
    if (!std::exchange(session.is_unflushed, true)) unflushed_.push_back(session.peer.session);
  }
  /// Flushes sessions until one has a problem, which it returns. While calls come in quick succession, a lone
  /// frame that is not urgent waits in the kernel for the next, which saves a third of the packets. `push`
  /// sends it, and so does a flush of anything else.
  std::optional<std::pair<protocol::SessionId, Error>> flush(Duration peer_timeout);
  void push();
  bool has_pushed_all() const { return held_ == 0; }

  void pause(Session& session);
  void resume(Session& session);

 private:
  void flush(Session& session, Duration peer_timeout);

  ProgressPoller& progress_;
  std::vector<std::unique_ptr<Session>> places_;
  std::vector<std::size_t> free_places_;
  std::unordered_map<std::uint64_t, Session*> by_ticket_;
  std::uint64_t last_serial_ = 0;
  /// It has room for all sessions, and has each at most once.
  std::vector<protocol::SessionId> unflushed_;
  /// The session whose socket keeps bytes back, or zero.
  protocol::SessionId held_ = 0;
};

}  // namespace towline
