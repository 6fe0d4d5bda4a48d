#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/socket.h"
#include "net/tls.h"

namespace towline::net {

/// A non-blocking byte stream, plain or TLS, for one thread at a time. No call keeps a pointer to its
/// caller's memory. A broken stream throws kPeerLost, and must not be used again.
class Stream {
 public:
  Stream() = default;
  explicit Stream(Socket socket) : socket_(std::move(socket)) {}

  /// All later bytes travel in TLS. Call `shake_hands` at once, and then whenever the socket is readable,
  /// until it returns true. Only then may bytes be sent or received.
  void encrypt(const Tls::Settings& settings) { tls_ = std::make_unique<Tls>(settings); }
  bool shake_hands() { return !tls_ || tls_->shake_hands(socket_); }

  explicit operator bool() const { return static_cast<bool>(socket_); }
  int fd() const { return socket_.fd(); }
  bool is_local() const { return socket_.is_local(); }
  bool is_encrypted() const { return tls_ != nullptr; }
  /// Bytes may go around the stream, as with splice, only if it is not encrypted.
  const Socket& socket() const { return socket_; }

  /// Returns how many bytes it has taken, which is 0 if the socket has no room. `flags` may be MSG_MORE.
  /// `files` travel on Unix sockets only, and only if a byte does.
  std::size_t send_some(std::span<iovec> pieces, int flags = 0, std::span<const int> files = {}) {
    return tls_ ? tls_->send_some(socket_, pieces, flags) : socket_.send_some(pieces, flags, files);
  }
  /// Whether bytes that were taken still wait here. If so, `flush` when the socket is writable.
  bool has_output() const { return tls_ && tls_->has_output(); }
  /// Returns true if no output is left.
  bool flush() { return !tls_ || tls_->flush(socket_); }

  /// Returns how many bytes it has stored, which is 0 if it must wait for the socket to be readable. With
  /// TLS, each of them has been authenticated, and a short count does not mean that the socket is empty.
  std::size_t receive_some(std::span<iovec> pieces, std::vector<Fd>* files = nullptr) {
    return tls_ ? tls_->receive_some(socket_, pieces) : socket_.receive_some(pieces, files);
  }
  /// Whether `receive_some` has bytes or an error that epoll will not report. It then makes no system call.
  bool has_input() const { return tls_ && tls_->has_input(); }

 private:
  Socket socket_;
  std::unique_ptr<Tls> tls_;
};

}  // namespace towline::net
