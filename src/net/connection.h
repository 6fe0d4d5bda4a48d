#pragma once

#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "net/shm_queue.h"
#include "net/stream.h"
#include "wire/frame.h"

namespace towline::net {

/// Frames over a stream that is never waited for. On one host they can move to a `ShmQueue`, after which the
/// socket carries only files, and single bytes that wake the peer.
class Connection {
 public:
  Connection(Stream stream, std::size_t frame_limit)
      : stream_(std::move(stream)), frame_limit_(frame_limit) {}

  Stream& stream() { return stream_; }
  const Stream& stream() const { return stream_; }

  /// Reads once, and returns whether anything came. Leaves the stream no input that epoll would not report.
  /// Throws kPeerLost at its end.
  bool receive();
  /// The next whole frame, valid until the next `receive`. Throws kRefused if it is past the limit.
  std::optional<std::string_view> next_frame();
  /// The other way to read: never past the end of one frame, so that other bytes may follow it.
  std::optional<std::string_view> receive_frame();
  std::string_view unread() const { return {inbox_.bytes.get() + inbox_.begin, inbox_.end - inbox_.begin}; }

  /// For appending whole frames.
  std::string& outbox() { return outbox_.bytes; }
  void queue(wire::Message&& message) { wire::encode(std::move(message), outbox()); }
  /// Sends `files`, which must stay open, no later than the next message that is queued.
  void attach(std::vector<int> files);
  /// For a message that has files: those that came with it or before it. This may read, like `receive`.
  std::vector<Fd> take_files();
  /// Sends what the peer has room for. A failure ends the stream, which `receive` reports after the peer's
  /// last words. With `hold`, TCP keeps the bytes until the next are sent, or until `Socket::push`.
  void flush(bool hold = false);
  std::size_t backlog() const { return outbox_.rest().size() + beside_queue_.rest().size(); }
  bool needs_a_writable_socket() const {
    return !(sends_to_queue_ ? beside_queue_ : outbox_).rest().empty() || stream_.has_output();
  }
  /// When the peer last took bytes of a backlog, or when that began.
  Time moved_at() const { return is_behind_ ? moved_at_ : Clock::now(); }

  /// Starts the move to a queue, which only one end may do. If that fails at any step, the socket serves.
  void offer_queue();
  /// Throws kRefused if the step is out of turn.
  void on_use_queue(const wire::UseQueue& step);
  /// Null until frames come through it.
  const std::shared_ptr<ShmQueue>& shm_queue() const { return incoming_queue_; }

 private:
  /// realloc grows it without copying or touching a large frame.
  struct Inbox {
    std::unique_ptr<char, void (*)(void*)> bytes{nullptr, std::free};
    std::size_t capacity = 0;
    std::size_t begin = 0;
    std::size_t end = 0;
    std::span<char> room(std::size_t size);
  };
  struct Outbox {
    std::string bytes;
    std::size_t done = 0;
    std::string_view rest() const { return {bytes.data() + done, bytes.size() - done}; }
  };

  std::size_t read_stream(std::span<char> room);
  bool read_frames(std::size_t most);
  bool read_wake_ups();
  bool read_queue();
  void send(bool hold);
  void send_on_stream(Outbox& outbox, int flags);
  void note_sent(Outbox& outbox, std::size_t bytes);
  void break_off(const Error& why);
  void wake_peer();
  void send_offer(std::shared_ptr<ShmQueue> queue);
  void answer_offer();
  /// Gives `queue` the peer's half, which has just come. False if that cannot be used.
  bool join(ShmQueue& queue);

  Stream stream_;
  std::size_t frame_limit_;
  Inbox inbox_;
  Outbox outbox_;
  /// What goes on the socket once the outbox goes to the queue.
  Outbox beside_queue_;
  /// Whether the last flush left some of the outbox, which may then start in the middle of a frame.
  bool is_behind_ = false;
  std::vector<int> outgoing_files_;
  std::vector<std::vector<Fd>> incoming_files_;
  Time moved_at_;
  Outcome send_failure_;
  /// Set once it has been offered.
  std::shared_ptr<ShmQueue> queue_;
  std::shared_ptr<ShmQueue> incoming_queue_;
  bool sends_to_queue_ = false;
};

/// Sends a small frame on a stream that has room for it, as a new one has. Throws kPeerLost if it has not.
void send_now(Stream& stream, wire::Message message, std::span<const int> files = {});
/// Tells the other end why it gets no further, if the stream takes that at once.
void turn_away(Stream& stream, const Error& why);

/// Throws a goodbye's error, or kRefused for any other message than `Expected`.
template <class Expected>
Expected expect(std::string_view frame) {
  wire::Message message = wire::decode(frame);
  if (auto* expected = std::get_if<Expected>(&message)) return std::move(*expected);
  if (const auto* goodbye = std::get_if<wire::Goodbye>(&message)) throw goodbye->error();
  malformed("a message came out of turn");
}

}  // namespace towline::net
