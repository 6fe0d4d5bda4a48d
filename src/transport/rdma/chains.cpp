#include "transport/rdma/chains.h"

#include <algorithm>

namespace towline::rdma {

Range Chains::Walk::peek(const Cursor& cursor) {
  const Row run = cursor.peek();
  if (run.address - addresses.offset >= addresses.length) {
    const auto after = std::ranges::upper_bound(side.reach.windows, run.address, {},
                                                [](const wire::Window& one) { return one.addresses.offset; });
    if (after == side.reach.windows.begin() || !after[-1].addresses.contains({run.address, 1}))
      fail(Code::kRefused, "the peer granted memory that is out of bounds");
    const wire::Window& window = after[-1];
    addresses = window.addresses;
    keys = window.keys.data();
  }
  return {run.address, std::min(run.length, addresses.length - (run.address - addresses.offset))};
}

Chains::Chain Chains::next(std::uint8_t from_nic, std::uint8_t to_nic) {
  if (left_.length == 0 || !cursors_) {
    left_ = parts_.back();
    parts_.pop_back();
    cursors_.emplace(Cursor(from_.side.layout, {from_.side.offset + left_.offset, left_.length}),
                     Cursor(to_.side.layout, {to_.side.offset + left_.offset, left_.length}));
  }
  auto& [reader, writer] = *cursors_;
  const std::uint64_t most = std::min<std::uint64_t>(left_.length, QueuePair::kLongestRead);
  std::uint64_t bytes = 0;
  std::size_t count = 0;
  while (bytes < most && count < reads_.size()) {
    const Range source = from_.peek(reader);
    const Range destination = to_.peek(writer);
    const auto length =
        static_cast<std::uint32_t>(std::min({source.length, destination.length, most - bytes}));
    const Read read{destination.offset, source.offset, length, to_.keys[to_nic], from_.keys[from_nic]};
    Read& last = reads_[count == 0 ? 0 : count - 1];
    if (count > 0 && last.to + last.length == read.to && last.from + last.length == read.from &&
        last.to_key == read.to_key && last.from_key == read.from_key) {
      last.length += length;
    } else {
      reads_[count++] = read;
    }
    reader.skip(length);
    writer.skip(length);
    bytes += length;
  }
  const Range part{left_.offset, bytes};
  left_ = {part.end(), left_.length - bytes};
  return {std::span(reads_).first(count), part};
}

}  // namespace towline::rdma
