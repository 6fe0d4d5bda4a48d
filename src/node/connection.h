#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/socket.h"
#include "transport/shm/mailbox.h"
#include "wire/frame.h"

namespace towline {

/// Frames over a socket that is never waited for. On one host they can move to a mailbox, after which the
/// socket carries only files, and single bytes that wake the peer.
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
  std::string_view unread() const { return inbox_.rest(); }

  void queue(wire::Message&& message);
  std::string& outbox() { return (sends_letters_ ? letters_ : outbox_).bytes; }
  /// Sends `files`, which must stay open, no later than the next message that is queued.
  void attach(std::vector<int> files);
  /// For a message that has files: those that came with it or before it.
  std::vector<Fd> take_files();
  /// Sends what the peer has room for. A broken socket is left for `receive` to find, after the peer's last
  /// words. With `hold`, TCP keeps the bytes until the next are sent, or until `Socket::push`.
  void flush(bool hold = false);
  std::size_t backlog() const { return outbox_.rest().size() + letters_.rest().size(); }
  bool needs_a_writable_socket() const { return !outbox_.rest().empty(); }
  /// When a `flush` last sent something.
  Time moved_at() const { return moved_at_; }

  /// Starts the move to a mailbox, which only one end may do. If that fails at any step, the socket serves.
  void offer_mailbox();
  /// Throws kRefused if the step is out of turn.
  void on_mailbox(const wire::UseMailbox& step);
  /// Null until frames come through it.
  const std::shared_ptr<Mailbox>& mailbox() const { return incoming_mailbox_; }

 private:
  struct Buffer {
    std::string bytes;
    std::size_t done = 0;
    std::string_view rest() const { return std::string_view(bytes).substr(done); }
    void compact();
  };

  /// Appends to `bytes`, if there is one.
  bool read_socket(std::string* bytes);
  bool read_mailbox();
  void flush_socket(bool hold);
  void flush_letters();
  void wake_peer();
  void send_offer(std::shared_ptr<Mailbox> mailbox);
  void answer_offer();
  /// Gives `mailbox` the peer's, which has just come. False if that cannot be used.
  bool join(Mailbox& mailbox);

  Socket socket_;
  std::size_t frame_limit_;
  Buffer inbox_;
  /// For the socket, and for the mailbox.
  Buffer outbox_;
  Buffer letters_;
  std::vector<int> outgoing_files_;
  std::deque<std::vector<Fd>> incoming_files_;
  Time moved_at_ = Clock::now();
  /// Set once it has been offered.
  std::shared_ptr<Mailbox> mailbox_;
  std::shared_ptr<Mailbox> incoming_mailbox_;
  bool sends_letters_ = false;
};

}  // namespace towline
