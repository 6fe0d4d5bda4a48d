#include "memory/checksum.h"

#include "base/crypto.h"
#include "base/error.h"
#include "base/safeguard.h"
#include "memory/copy.h"
#include "memory/copy_guard.h"
#include "memory/cursor.h"

namespace towline {
namespace {

// Stays in the cache between its packing and its sum.
constexpr std::uint64_t kChecksumBlock = 256 * kKiB;

}  // namespace

std::uint64_t Checksum::of(const Layout& layout) {
  Checksum sum;
  sum.add(layout, {0, layout.size()});
  return sum.value();
}

void Checksum::compare(std::uint64_t at_source, std::uint64_t at_destination) {
  if (at_source == at_destination || TOWLINE_WITHOUT(checksum_comparison)) return;
  fail(Code::kCorrupt, "the checksum is ", hex(at_source), " at the source but ", hex(at_destination),
       " at the destination: either was changed during the transfer, or memory or the network is faulty");
}

// Each block has a key of its own, so that blocks in the wrong order change the sum.
void Checksum::add(const Layout& layout, Range chunk, const Until& until) {
  std::string buffer;
  for (std::uint64_t at = chunk.offset; at < chunk.end(); at += kChecksumBlock) {
    const Range block{at, std::min(kChecksumBlock, chunk.end() - at)};
    const Row first = Cursor(layout, block).peek();
    const bool may_vanish = copies_are_guarded() && !TOWLINE_WITHOUT(checksum_of_a_copy);
    const bool lies_ready = layout.device() == kHost && first.length == block.length && !may_vanish;
    if (!lies_ready) {
      buffer.resize(block.length);
      gather(layout, block, buffer.data(), until);
    }
    sum_ += gmac(at / kChecksumBlock, {lies_ready ? first.pointer() : buffer.data(), block.length});
  }
}

}  // namespace towline
