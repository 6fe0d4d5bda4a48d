// The bytes of a verbs export. For each NIC of its node they have a key, and how far that NIC is from the
// memory. The id of their fabric follows, as keys mean nothing to NICs that have been opened again.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "memory/layout.h"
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

inline void name_fabric(std::string& bytes, std::uint64_t id) {
  bytes.append(reinterpret_cast<const char*>(&id), sizeof id);
}

inline bool are_of_one_fabric(const wire::RemoteRegion& one, const wire::RemoteRegion& other) {
  const auto id_of = [](std::string_view bytes) {
    return bytes.substr(bytes.size() - bytes.size() % kBytesPerNic);
  };
  return id_of(one.bytes) == id_of(other.bytes);
}

/// The NIC must have one.
inline std::uint64_t key_for(const wire::RemoteRegion& region, std::size_t nic) {
  std::uint64_t key = 0;
  std::memcpy(&key, &region.bytes[nic * kBytesPerNic + 1], sizeof key);
  return key;
}

/// One end of some READs: a payload's addresses, and the keys to them.
struct KeyedMemory {
  KeyedMemory(Layout its_layout, wire::RemoteKeys its_keys)
      : layout(std::move(its_layout)), keys(std::move(its_keys)) {}
  explicit KeyedMemory(const wire::RemoteRegion& whole)
      : KeyedMemory(Layout::of_pieces({whole.addresses}), {whole}) {}

  /// Each NIC's greatest distance from the regions under that range of the payload. They may be any that a
  /// peer has sent. Throws kRefused if it lies outside them.
  NicDistances distances(Range range) const {
    NicDistances greatest{};
    const wire::RemoteRegion* region = nullptr;
    for (const Range extent : layout.extents(range)) {
      if (region != nullptr && region->addresses.contains(extent)) continue;
      for (std::uint64_t at = extent.offset; at < extent.end(); at = region->addresses.end()) {
        region = &region_at(keys, at);
        if (region->addresses.end() <= at) malformed("the peer's keys are malformed");
        widen(greatest, *region);
      }
    }
    return greatest;
  }

  bool is_of_the_fabric_of(const wire::RemoteRegion& other) const {
    return std::ranges::all_of(keys,
                               [&](const wire::RemoteRegion& own) { return are_of_one_fabric(own, other); });
  }

  Layout layout;
  wire::RemoteKeys keys;

 private:
  static void widen(NicDistances& distances, const wire::RemoteRegion& region) {
    const std::size_t known = region.is(Export::Kind::kVerbs) ? region.bytes.size() / kBytesPerNic : 0;
    for (std::size_t nic = 0; nic < distances.size(); ++nic) {
      const auto own = nic < known ? static_cast<std::uint8_t>(region.bytes[nic * kBytesPerNic]) : kNoKey;
      distances[nic] = std::max(distances[nic], own);
    }
  }
};

}  // namespace towline::verbs
