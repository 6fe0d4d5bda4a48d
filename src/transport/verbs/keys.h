// The bytes of a verbs export. For each NIC of its node they have a key, and how far that NIC is from the
// memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "wire/rdma_messages.h"

namespace towline::verbs {

/// The distance of a NIC that has no key.
constexpr std::uint8_t kNoKey = 255;
constexpr std::size_t kBytesPerNic = 1 + sizeof(std::uint64_t);

using NicDistances = std::array<std::uint8_t, wire::kMaxNics>;

inline void add_key(std::string& bytes, std::uint8_t distance, std::uint64_t key) {
  bytes += static_cast<char>(distance);
  bytes.append(reinterpret_cast<const char*>(&key), sizeof key);
}

/// The NIC must have one.
inline std::uint64_t key_for(const wire::RemoteRegion& region, std::size_t nic) {
  std::uint64_t key = 0;
  std::memcpy(&key, &region.bytes[nic * kBytesPerNic + 1], sizeof key);
  return key;
}

/// Each NIC's greatest distance from those regions, which may be any that a peer has sent.
inline NicDistances distances_from(const wire::RemoteKeys& keys) {
  NicDistances distances{};
  if (keys.empty()) distances.fill(kNoKey);
  for (const wire::RemoteRegion& region : keys) {
    const std::size_t known = region.is(Export::Kind::kVerbs) ? region.bytes.size() / kBytesPerNic : 0;
    for (std::size_t nic = 0; nic < distances.size(); ++nic) {
      const auto own = nic < known ? static_cast<std::uint8_t>(region.bytes[nic * kBytesPerNic]) : kNoKey;
      distances[nic] = std::max(distances[nic], own);
    }
  }
  return distances;
}

/// One end of some READs: a payload's addresses, and the keys to them.
struct KeyedMemory {
  KeyedMemory(Layout its_layout, wire::RemoteKeys its_keys)
      : layout(std::move(its_layout)), keys(std::move(its_keys)), distances(distances_from(keys)) {}
  explicit KeyedMemory(const wire::RemoteRegion& whole)
      : KeyedMemory(Layout::of_pieces({whole.addresses}), {whole}) {}

  Layout layout;
  wire::RemoteKeys keys;
  NicDistances distances;
};

}  // namespace towline::verbs
