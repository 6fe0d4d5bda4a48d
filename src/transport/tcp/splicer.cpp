#include "transport/tcp/splicer.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "base/text.h"

namespace towline {
namespace {

// Pipes count against the user's allowance, which by default is 64 MiB for all its processes.
constexpr int kPipeBytes = kMiB;
constexpr int kMostPipes = 16;
std::atomic<int> splicers = 0;

}  // namespace

Splicer::Splicer() {
  std::array<int, 2> ends{};
  if (++splicers > kMostPipes || ::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return;
  out_ = Fd(ends[0]);
  in_ = Fd(ends[1]);
  if (::fcntl(in_.get(), F_SETPIPE_SZ, kPipeBytes) < 0) in_ = Fd();
}

Splicer::~Splicer() { --splicers; }

void Splicer::load(std::span<const iovec> pieces) {
  const ssize_t bytes = in_ ? ::vmsplice(in_.get(), pieces.data(), pieces.size(), SPLICE_F_NONBLOCK) : 0;
  loaded_ = bytes > 0 ? static_cast<std::size_t>(bytes) : 0;
}

// A broken socket raises SIGPIPE, which a node's threads block, and is left for the copy to report.
std::size_t Splicer::unload(const BlockingStream& socket, const Deadline& patience) {
  std::size_t sent = 0;
  while (sent < loaded_ && in_) {
    const ssize_t bytes = ::splice(out_.get(), nullptr, socket.fd(), nullptr, loaded_ - sent,
                                   SPLICE_F_MORE | SPLICE_F_NONBLOCK);
    if (bytes > 0) {
      sent += static_cast<std::size_t>(bytes);
    } else if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) {
      socket.await_writable(patience);
    } else {
      in_ = Fd();
    }
  }
  loaded_ = 0;
  return sent;
}

}  // namespace towline
