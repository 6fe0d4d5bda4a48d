// The questions and answers by which a reader gets at a source's memory without the connection carrying it.
// They travel on a data connection, where the source answers in any order.
#pragma once

#include "wire/parts.h"

namespace towline::wire {

/// A source copies staged chunks into the slots of a ring: one that NICs read, or one on its GPU that a
/// neighbour maps.
constexpr std::uint32_t kStageSlots = 4;
constexpr std::uint64_t kStageBytes = std::uint64_t{1} << 20U;
constexpr std::uint64_t kGpuStageBytes = std::uint64_t{8} << 20U;

/// Asks the source to copy a range of a leased payload into a slot.
struct Stage {
  /// In the place of a slot: the reader has no more use for the ring.
  static constexpr std::uint32_t kDone = kStageSlots;

  std::uint32_t slot = kDone;
  RequestId request = 0;
  Range range{};
  /// Over RDMA: the ring is to lie in host memory, even where NICs could reach one on the GPU.
  bool on_host = false;
  auto fields() { return std::tie(slot, request, range, on_host); }
};

struct Staged {
  std::uint32_t slot = Stage::kDone;
  Answer answer = Answer::kLeaseEnded;
  /// The whole ring.
  RemoteRegion region{};
  /// The source is short of staging memory, so the reader is to give the ring back soon.
  bool is_crowded = false;
  /// If not empty, there is no ring: for the moment if the source is crowded, or else because its NICs or its
  /// GPU refuse.
  std::string problem{};
  auto fields() { return std::tie(slot, answer, region, is_crowded, problem); }
};

constexpr std::size_t kMostSharedFiles = 64;

/// Asks a neighbour for the files of the GPU memory at `wanted`, in a region of that request's grant or in
/// the ring.
struct Share {
  RequestId request = 0;
  std::uint64_t region = 0;
  std::vector<Range> wanted{};
  auto fields() { return std::tie(request, region, wanted); }
};

/// Where each of the files belongs that have just come. They may be only a part of what was wanted. With none
/// and no problem, the region has been retired.
struct Shared {
  std::vector<Range> buffers{};
  std::string problem{};
  auto fields() { return std::tie(buffers, problem); }
};

}  // namespace towline::wire
