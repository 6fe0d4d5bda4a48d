#include "node/connection.h"

#include <algorithm>
#include <array>

namespace towline {
namespace {

// Drops the bytes that are done with, in amortised constant time, and the memory that a large frame left.
void compact(std::string& buffer, std::size_t& done) {
  if (done < buffer.size() - done) return;
  buffer.erase(0, std::exchange(done, 0));
  if (buffer.empty() && buffer.capacity() > 256 * kKiB) buffer.shrink_to_fit();
}

}  // namespace

bool Connection::receive() {
  std::array<char, wire::kMaxInlineBytes + 4 * kKiB> buffer;
  iovec piece{buffer.data(), std::min(buffer.size(), frame_limit_)};
  std::vector<Fd> files;
  const std::size_t received = socket_.receive_some({&piece, 1}, &files);
  if (!files.empty()) incoming_files_ = std::move(files);
  inbox_.append(buffer.data(), received);
  return received > 0;
}

std::optional<std::string_view> Connection::next_frame() {
  compact(inbox_, parsed_);
  const std::string_view rest = unread();
  const auto size = wire::frame_size(rest, frame_limit_);
  if (!size || *size > rest.size()) return std::nullopt;
  parsed_ += *size;
  return rest.substr(0, *size);
}

void Connection::flush() {
  if (backlog() == 0) return;
  const std::size_t before = sent_;
  iovec piece = to_iovec(std::string_view(outbox_).substr(sent_));
  if (const Outcome problem = attempt([&] { sent_ += socket_.send_some({&piece, 1}, 0, outgoing_files_); })) {
    sent_ = outbox_.size();
    // The socket may be sound: the kernel counts the files in flight against the sender's limit.
    if (!std::exchange(outgoing_files_, {}).empty()) {
      queue(wire::Goodbye{Code::kUnavailable, cat("the peer cannot pass its shared memory (", problem->what(),
                                                  "); raise its ulimit -n")});
    }
  }
  if (sent_ > before) {
    moved_at_ = Clock::now();
    outgoing_files_.clear();
  }
  compact(outbox_, sent_);
}

}  // namespace towline
