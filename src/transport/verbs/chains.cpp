#include "transport/verbs/chains.h"

#include <algorithm>

namespace towline::verbs {

Range Chains::Walk::peek() {
  const Row run = cursor.peek();
  if (region == nullptr || !region->addresses.contains({run.address, 1}))
    region = &region_at(keys, run.address);
  return {run.address,
          std::min(run.length, region->addresses.length - (run.address - region->addresses.offset))};
}

std::span<Read> Chains::next(std::span<Read> reads, std::uint8_t from_nic, std::uint8_t to_nic) {
  std::size_t count = 0;
  for (std::uint64_t room = std::min(left(), QueuePair::kChainBytes); room > 0 && count < reads.size();) {
    const Range source = from_.peek();
    const Range destination = to_.peek();
    const Read read{destination.offset, source.offset, std::min({source.length, destination.length, room}),
                    key_for(*to_.region, to_nic), key_for(*from_.region, from_nic)};
    Read& last = reads[count == 0 ? 0 : count - 1];
    if (count > 0 && last.to + last.length == read.to && last.from + last.length == read.from &&
        last.to_key == read.to_key && last.from_key == read.from_key) {
      last.length += read.length;
    } else {
      reads[count++] = read;
    }
    from_.cursor.skip(read.length);
    to_.cursor.skip(read.length);
    room -= read.length;
  }
  return reads.first(count);
}

}  // namespace towline::verbs
