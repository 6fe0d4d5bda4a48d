#include "transport/stream/splicer.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/text.h"

namespace towline {

void Splicer::open() {
  constexpr int kPipeBytes = kMiB;
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return;
  out_ = Fd(ends[0]);
  in_ = Fd(ends[1]);
  if (::fcntl(in_.get(), F_SETPIPE_SZ, kPipeBytes) < 0) in_ = Fd();
}

// A broken socket raises SIGPIPE, which a node's threads block, and is left for the copy to report.
std::size_t Splicer::lend(const Socket& socket, std::span<const iovec> pieces) {
  if (!std::exchange(was_opened_, true)) open();
  const ssize_t loaded = in_ ? ::vmsplice(in_.get(), pieces.data(), pieces.size(), SPLICE_F_NONBLOCK) : 0;
  if (loaded <= 0) return 0;
  const ssize_t sent = ::splice(out_.get(), nullptr, socket.fd(), nullptr, static_cast<std::size_t>(loaded),
                                SPLICE_F_MORE | SPLICE_F_NONBLOCK);
  if (sent < loaded) {
    is_full_ = sent > 0 || errno == EAGAIN;
    in_ = Fd();  // What is left in the pipe must never be sent.
  }
  return sent > 0 ? static_cast<std::size_t>(sent) : 0;
}

}  // namespace towline
