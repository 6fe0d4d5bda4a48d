#pragma once

#include <sys/uio.h>

#include <span>

#include "transport/blocking_stream.h"

namespace towline {

/// A pipe through which a socket is lent pages in the place of copies. The socket sends what they hold at
/// some later time, which may be after their owner has changed them.
///
/// Nothing here fails. Whatever cannot be lent, for want of a pipe or of a right, is left to be copied.
class Splicer {
 public:
  Splicer();
  Splicer(const Splicer&) = delete;
  Splicer& operator=(const Splicer&) = delete;
  ~Splicer();

  /// Takes a reference to the first pages of `pieces`, without waiting. The pipe must be empty.
  void load(std::span<const iovec> pieces);
  /// Passes them on, and returns the number of bytes that the socket has. It touches no memory of the
  /// caller's. Zero means that nothing more can be lent.
  std::size_t unload(const BlockingStream& socket, const Deadline& patience);

 private:
  Fd out_;
  Fd in_;
  std::size_t loaded_ = 0;
};

}  // namespace towline
