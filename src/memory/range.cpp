#include "memory/range.h"

#include <unistd.h>

#include "base/error.h"
#include "memory/tensor.h"

namespace towline {

Range pages_around(Range addresses) {
  static const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  const std::uint64_t start = addresses.offset / page * page;
  return {start, (addresses.end() - start + page - 1) / page * page};
}

std::string describe(Range addresses) {
  return cat("the ", addresses.length, " bytes at ", hex(addresses.offset));
}

std::vector<Range> merged(std::vector<Range> pieces) {
  std::size_t kept = 0;
  for (const Range piece : pieces) {
    if (piece.end() < piece.offset || piece.length > kMaxBytes) {
      fail(Code::kInvalidArgument, describe(piece), " reach outside any memory");
    }
    if (kept > 0 && pieces[kept - 1].end() == piece.offset) {
      pieces[kept - 1].length += piece.length;
    } else if (piece.length > 0) {
      pieces[kept++] = piece;
    }
  }
  if (kept > kMaxPieces) {
    fail(Code::kInvalidArgument, "a batch has ", kept, " separate pieces; the limit is ", kMaxPieces);
  }
  pieces.resize(kept);
  return pieces;
}

}  // namespace towline
