#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <span>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/fd.h"
#include "base/socket_address.h"

namespace towline {

/// A non-blocking stream socket, TCP or Unix. A broken connection throws kPeerLost.
class Socket {
 public:
  Socket() = default;
  /// These three throw kUnavailable. `open` makes a socket for `connect`.
  static Socket listen(const SocketAddress& endpoint);
  static Socket open(const SocketAddress& endpoint);
  /// True once it is connected. Until then, call it again: over TCP when the socket is writable, and on a
  /// Unix socket after a pause.
  bool connect(const SocketAddress& endpoint) const;
  /// Before `connect`: keeps TCP's segments to that size, in both directions.
  void limit_segments(int bytes) const;
  /// Empty if no connection waits. Throws kUnavailable if one waits and cannot be taken.
  Socket accept() const;

  int fd() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }
  bool is_local() const { return local_; }
  /// The process at the other end of a Unix socket; 0 if it is in another PID namespace.
  pid_t peer_pid() const;

  /// These two return the bytes moved, and 0 where they would block. Up to 64 `files` travel, on Unix sockets
  /// only. If the kernel had to drop some, the last that is received is empty.
  std::size_t send_some(std::span<iovec> pieces, int flags = 0, std::span<const int> files = {}) const;
  std::size_t receive_some(std::span<iovec> pieces, std::vector<Fd>* files = nullptr) const;
  /// About how many bytes a send would take.
  std::size_t send_room() const;

  /// Sends what TCP has kept back for MSG_MORE.
  void push() const;
  /// Both ends then find the connection closed.
  void shut_down() const;

 private:
  Socket(Fd fd, bool local) : fd_(std::move(fd)), local_(local) {}

  Fd fd_;
  bool local_ = false;
};

/// Whether a connection could not be opened because of the far end or the way there, and not for want of
/// anything at either end.
inline bool is_unreachable(const Error& error) {
  return error.code() == Code::kUnavailable &&
         (error.reason() == Reason::kUnreachable || error.reason() == Reason::kNobodyListens);
}
Hint hint_for_no_way();

/// Bytes to send, in the form that the kernel takes.
inline iovec to_iovec(std::string_view bytes) { return {const_cast<char*>(bytes.data()), bytes.size()}; }

}  // namespace towline
