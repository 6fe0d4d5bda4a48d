#include "net/connection.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/safeguard.h"

namespace towline::net {
namespace {

// An introduction's and a queue's.
constexpr std::size_t kMostSetsOfFiles = 2;
constexpr std::size_t kReadBytes = ShmQueue::kCapacity;
// A buffer that a large frame has grown past this is given back.
constexpr std::size_t kKeptBytes = 2 * kReadBytes;

}  // namespace

std::span<char> Connection::Inbox::room(std::size_t size) {
  if (begin == end && capacity > kKeptBytes) *this = {};
  if (begin > 0 && (begin == end || capacity - end < size)) {
    std::memmove(bytes.get(), bytes.get() + begin, end - begin);
    end -= std::exchange(begin, 0);
  }
  if (capacity - end < size) {
    const std::size_t wanted = std::max(2 * capacity, end + size);
    char* const grown = static_cast<char*>(std::realloc(bytes.get(), wanted));
    if (grown == nullptr) throw std::bad_alloc();
    std::ignore = bytes.release();
    bytes.reset(grown);
    capacity = wanted;
  }
  return {bytes.get() + end, size};
}

bool Connection::receive() {
  if (!incoming_queue_) {
    bool has_come = read_frames(std::min(frame_limit_, kReadBytes));
    while (stream_.has_input()) has_come |= read_frames(kReadBytes);
    return has_come;
  }
  if (read_queue()) return true;
  bool is_woken = false;
  const Outcome end = attempt([&] { is_woken = read_wake_ups(); });
  if (read_queue()) return true;
  if (end) throw Error(*end);
  return is_woken;
}

std::optional<std::string_view> Connection::next_frame() {
  const std::string_view rest = unread();
  const auto size = wire::frame_size(rest, frame_limit_);
  if (!size || *size > rest.size()) return std::nullopt;
  inbox_.begin += *size;
  return rest.substr(0, *size);
}

std::optional<std::string_view> Connection::receive_frame() {
  while (true) {
    if (const auto frame = next_frame()) return frame;
    const std::size_t size = wire::frame_size(unread(), frame_limit_).value_or(wire::kLengthBytes);
    if (!read_frames(std::min(size - unread().size(), kReadBytes))) return std::nullopt;
  }
}

std::size_t Connection::read_stream(std::span<char> room) {
  iovec piece{room.data(), room.size()};
  std::vector<Fd> files;
  try {
    const std::size_t received = stream_.receive_some({&piece, 1}, stream_.is_local() ? &files : nullptr);
    if (!files.empty() && incoming_files_.size() < kMostSetsOfFiles)
      incoming_files_.push_back(std::move(files));
    return received;
  } catch (const Error&) {
    if (send_failure_ && send_failure_->reason() != Reason::kConnectionLost) throw Error(*send_failure_);
    throw;
  }
}

bool Connection::read_frames(std::size_t most) {
  const std::size_t received = read_stream(inbox_.room(most));
  inbox_.end += received;
  return received > 0;
}

bool Connection::read_wake_ups() {
  std::array<char, 4 * kKiB> ignored;
  return read_stream(ignored) > 0;
}

bool Connection::read_queue() {
  const ShmQueue::Moved moved = queue_->receive(inbox_.room(ShmQueue::kCapacity).data());
  inbox_.end += moved.bytes;
  if (moved.must_wake_peer) wake_peer();
  return moved.bytes > 0;
}

void Connection::attach(std::vector<int> files) {
  outgoing_files_ = std::move(files);
  if (sends_to_queue_) wake_peer();
}

std::vector<Fd> Connection::take_files() {
  // They were sent before the frame was, so only so many bytes as the socket holds can be ahead of them.
  constexpr int kMostReads = 64;
  for (int reads = 0; incoming_queue_ && incoming_files_.empty() && reads < kMostReads; ++reads) {
    if (!read_wake_ups()) break;
    read_queue();  // Whatever the bytes were to wake this end for.
  }
  if (incoming_files_.empty()) return {};
  std::vector<Fd> files = std::move(incoming_files_.front());
  incoming_files_.erase(incoming_files_.begin());
  return files;
}

void Connection::flush(bool hold) {
  if (!send_failure_) {
    if (const Outcome problem = attempt([&] { send(hold); })) break_off(*problem);
  }
  if (send_failure_) outbox_ = beside_queue_ = {};
}

void Connection::send(bool hold) {
  if (!sends_to_queue_) return send_on_stream(outbox_, hold ? MSG_MORE : 0);
  // Files go ahead of the frame that speaks of them, and a byte that wakes goes after it.
  if (!outgoing_files_.empty()) send_on_stream(beside_queue_, 0);
  if (outgoing_files_.empty() && !outbox_.rest().empty()) {
    const ShmQueue::Moved moved = queue_->send(outbox_.rest());
    if (moved.must_wake_peer) wake_peer();
    note_sent(outbox_, moved.bytes);
  }
  if (!beside_queue_.rest().empty()) send_on_stream(beside_queue_, 0);
}

void Connection::send_on_stream(Outbox& outbox, int flags) {
  if (outbox.rest().empty()) return void(stream_.flush());
  iovec piece = to_iovec(outbox.rest());
  const std::size_t sent = stream_.send_some({&piece, 1}, flags, outgoing_files_);
  if (sent > 0) outgoing_files_.clear();
  note_sent(outbox, sent);
}

// Drops what was sent, in amortised constant time. Only a backlog is worth a look at the clock.
void Connection::note_sent(Outbox& outbox, std::size_t bytes) {
  outbox.done += bytes;
  const bool is_behind = !outbox.rest().empty();
  if (&outbox == &outbox_) {
    if (is_behind && (bytes > 0 || !is_behind_)) moved_at_ = Clock::now();
    is_behind_ = is_behind;
  }
  if (outbox.done >= outbox.rest().size()) outbox.bytes.erase(0, std::exchange(outbox.done, 0));
  if (!is_behind && outbox.bytes.capacity() > kKeptBytes) outbox.bytes.shrink_to_fit();
}

// The socket may be sound, as after ENOBUFS. But frames are lost, so none may follow them.
void Connection::break_off(const Error& why) {
  // The kernel counts the files in flight against the sender's limit.
  if (!std::exchange(outgoing_files_, {}).empty() && !is_behind_) {
    attempt([&] {
      outbox_ = {};
      queue(wire::Goodbye::of(make_error(Code::kUnavailable, Reason::kOutOfResources,
                                         "the peer cannot pass its shared memory (", why.what(), ")",
                                         hint("raise its ulimit -n"))));
      send(false);
    });
  }
  outbox_ = {};
  if (TOWLINE_WITHOUT(closing_after_a_failed_send)) return;
  send_failure_ = why;
  stream_.socket().shut_down();
}

void Connection::wake_peer() {
  if (beside_queue_.rest().empty()) beside_queue_.bytes += '!';
}

void Connection::offer_queue() {
  if (!queue_) attempt([this] { send_offer(std::make_shared<ShmQueue>()); });
}

// At once or not at all, so that its file cannot be confused with others, nor end the session.
void Connection::send_offer(std::shared_ptr<ShmQueue> queue) {
  flush();
  if (backlog() > 0) return;
  send_now(stream_, wire::UseQueue{}, std::array{queue->file()});
  queue->close_file();
  queue_ = std::move(queue);
}

void Connection::on_use_queue(const wire::UseQueue& step) {
  const bool is_joined = queue_ && queue_->is_joined();
  if (!stream_.is_local() || incoming_queue_ || step.from_now_on != is_joined) {
    malformed("a move to shared memory came out of turn");
  }
  if (!step.from_now_on && !queue_) return answer_offer();
  if (!step.from_now_on && !join(*queue_)) return;
  // Each end has now shown that it can read the other's. No byte that only wakes may go ahead of this frame.
  if (!std::exchange(sends_to_queue_, true)) {
    queue(wire::UseQueue{true});
    std::swap(outbox_, beside_queue_);
    is_behind_ = false;
  }
  if (!step.from_now_on) return;
  incoming_queue_ = queue_;
  inbox_.begin = inbox_.end;
  read_queue();
}

void Connection::answer_offer() {
  std::shared_ptr<ShmQueue> queue;
  if (attempt([&] { queue = std::make_shared<ShmQueue>(); })) {
    take_files();  // Or they would pass for the next message's.
  } else if (join(*queue)) {
    attempt([&] { send_offer(queue); });
  }
}

bool Connection::join(ShmQueue& queue) {
  const std::vector<Fd> files = take_files();
  if (!files.empty()) attempt([&] { queue.join(files.front()); });
  return queue.is_joined();
}

void send_now(Stream& stream, wire::Message message, std::span<const int> files) {
  const std::string frame = wire::encode(std::move(message));
  iovec piece = to_iovec(frame);
  if (stream.send_some({&piece, 1}, 0, files) != frame.size() || stream.has_output())
    fail(Code::kPeerLost, Reason::kConnectionLost, "the peer does not read its connection");
}

void turn_away(Stream& stream, const Error& why) {
  // It must not take this node's shortage for its own.
  const char* where = why.code() == Code::kUnavailable ? "at the peer, " : "";
  attempt([&] {
    if (stream) send_now(stream, wire::Goodbye::of(make_error(why.code(), where, why)));
  });
}

}  // namespace towline::net
