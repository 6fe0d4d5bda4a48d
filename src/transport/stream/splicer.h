#pragma once

#include <sys/uio.h>

#include <span>

#include "base/socket.h"

namespace towline {

/// A pipe through which a socket is lent pages in the place of copies. The socket sends what they hold at
/// some later time, which may be after their owner has changed them.
///
/// Pipes count against an allowance of the user's, so one lasts only for a turn of a worker, and never waits
/// for a peer. Nothing here fails: what cannot be lent, for want of a pipe or of a right, is left to be
/// copied.
class Splicer {
 public:
  /// Returns how many of the first bytes the socket has taken.
  std::size_t lend(const Socket& socket, std::span<const iovec> pieces);
  /// The socket had no room for some. Nothing more is then lent.
  bool is_full() const { return is_full_; }

 private:
  void open();

  Fd out_;
  Fd in_;
  bool was_opened_ = false;
  bool is_full_ = false;
};

}  // namespace towline
