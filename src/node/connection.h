#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/socket.h"
#include "wire/frame.h"

namespace towline {

/// Frames over a socket that is never waited for.
class Connection {
 public:
  Connection(Socket socket, std::size_t frame_limit)
      : socket_(std::move(socket)), frame_limit_(frame_limit) {}

  const Socket& socket() const { return socket_; }
  Socket take_socket() { return std::move(socket_); }

  /// Reads once, and returns whether anything came. Throws kPeerLost at the end of the stream.
  bool receive();
  /// The next whole frame, valid until the next call. Throws kRefused if it is past the limit.
  std::optional<std::string_view> next_frame();
  std::string_view unread() const { return std::string_view(inbox_).substr(parsed_); }

  void queue(wire::Message message) { wire::encode(std::move(message), outbox_); }
  /// Sends `files`, which must stay open, no later than the next message that is queued.
  void attach(std::vector<int> files) { outgoing_files_ = std::move(files); }
  /// The files that came last.
  std::vector<Fd> take_files() { return std::move(incoming_files_); }
  /// Sends what the socket takes. A broken socket is left for `receive` to find, after the peer's last words.
  void flush();
  std::size_t backlog() const { return outbox_.size() - sent_; }

  /// When a `flush` last sent something.
  Time moved_at() const { return moved_at_; }

 private:
  Socket socket_;
  std::size_t frame_limit_;
  std::string inbox_;
  std::size_t parsed_ = 0;
  std::string outbox_;
  std::size_t sent_ = 0;
  std::vector<int> outgoing_files_;
  std::vector<Fd> incoming_files_;
  Time moved_at_ = Clock::now();
};

}  // namespace towline
