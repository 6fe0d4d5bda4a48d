#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <span>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/poller.h"
#include "base/socket_address.h"

namespace towline {

/// When a blocking call on a socket gives up: with kCancelled once `stop` is raised, else with kTimeout.
struct Deadline {
  const Signal& stop;
  Time deadline = kNever;
};

/// A non-blocking stream socket, TCP or Unix. A broken connection throws kPeerLost.
class Socket {
 public:
  /// The kUnavailable of a `connect` that failed at the far end or on the way, and not for want of anything
  /// here.
  struct Unreachable : Error {
    using Error::Error;
  };
  /// The host was reached, and has nothing at that port.
  struct NobodyListens : Unreachable {
    using Unreachable::Unreachable;
  };

  Socket() = default;
  /// These two throw kUnavailable.
  static Socket listen(const SocketAddress& endpoint);
  static Socket connect(const SocketAddress& endpoint, const Deadline& patience);
  /// Empty if no connection waits. Throws kUnavailable if one waits and cannot be taken.
  Socket accept() const;

  int fd() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }
  bool is_local() const { return local_; }
  /// The process at the other end of a Unix socket; 0 if it is in another PID namespace.
  pid_t peer_pid() const;

  /// These two return the bytes moved, and 0 where they would block. `files` travel on Unix sockets only.
  /// If the kernel had to drop some, the last that is received is empty.
  std::size_t send_some(std::span<iovec> pieces, int flags = 0, std::span<const int> files = {}) const;
  std::size_t receive_some(std::span<iovec> pieces, std::vector<Fd>* files = nullptr) const;

  void send_all(std::string_view bytes, const Deadline& patience, int flags = 0) const;
  void receive_all(std::span<char> bytes, const Deadline& patience, std::vector<Fd>* files = nullptr) const;
  void await_readable(const Deadline& patience) const;
  void await_writable(const Deadline& patience) const;

  /// Sends what TCP has kept back for MSG_MORE.
  void push() const;
  /// Both ends then find the connection closed.
  void shut_down() const;

 private:
  Socket(Fd fd, bool local) : fd_(std::move(fd)), local_(local) {}
  static Socket open(const SocketAddress& endpoint);
  void await(short events, const Deadline& patience) const;

  Fd fd_;
  bool local_ = false;
};

/// Bytes to send, in the form that the kernel takes.
inline iovec to_iovec(std::string_view bytes) { return {const_cast<char*>(bytes.data()), bytes.size()}; }

}  // namespace towline
