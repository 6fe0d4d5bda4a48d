#include "wire/parts.h"

#include <algorithm>

#include "base/error.h"

namespace towline::wire {

RemoteRegion remote_region(const Export& exported) {
  return {exported.addresses, exported.id, static_cast<std::uint8_t>(exported.kind), exported.bytes};
}

RemoteKeys remote_keys(const ExportSet& exports) {
  RemoteKeys keys;
  keys.reserve(exports.size());
  for (const auto& one : exports) keys.push_back(remote_region(*one));
  return keys;
}

const RemoteRegion& region_at(const RemoteKeys& keys, std::uint64_t address) {
  const auto after = std::ranges::upper_bound(
      keys, address, {}, [](const RemoteRegion& region) { return region.addresses.offset; });
  if (after == keys.begin() || !after[-1].addresses.contains({address, 1})) {
    malformed("the peer granted memory that is out of bounds");
  }
  return after[-1];
}

}  // namespace towline::wire
