#include "memory/cuda/device_copy.h"

#include <algorithm>

#include "base/backoff.h"
#include "memory/cuda/backing.h"
#include "memory/cuda/copy_plan.h"
#include "memory/cuda/resources.h"
#include "memory/cursor.h"

namespace towline::cuda {
namespace {

// These fill a GPU's memory bus, and PCIe, and leave most of its threads to the model.
constexpr std::uint64_t kMostBlocks = 256;
constexpr std::uint64_t kMostBlocksOverPcie = 32;
// Streams share a few hardware queues. A launch that has not started by then may stand behind another
// stream's work, and moves to a stream that is free. It starts at the back there, so it waits twice as long
// each time, and in the end stays.
constexpr Duration kFirstWaitInAQueue = std::chrono::milliseconds(5);
constexpr int kMostMoves = 7;
constexpr std::size_t kMostPlainCopies = 256;
// A launch that has started runs to its end, which must come within the margin of a permit.
constexpr std::uint64_t kMostBytesUnderAPermit = 128 * kMiB;

/// Throws if a copy may not be queued now.
using LastCheck = std::function<void()>;

// Returns the stream that has run it.
std::shared_ptr<CopyStream> run_kernel(int device, const Launch& launch, const CopyPlan& plan,
                                       unsigned blocks, const Until& until, const LastCheck& check) {
  std::shared_ptr<CopyStream> stream = borrow_stream(device, until);
  int moves = 0;
  const auto start = [&] {
    check();
    stream->launch(launch, plan, blocks);
    if (TOWLINE_WITHOUT(staying_in_a_queue)) return Clock::now() + kFirstWaitInAQueue;
    return moves < kMostMoves ? Clock::now() + kFirstWaitInAQueue * (1 << moves++) : kNever;
  };
  Backoff backoff;
  for (Time moves_at = start(); !stream->is_idle(); backoff.pause()) {
    if (stream->has_started()) continue;
    const bool is_over = until.is_over() && !TOWLINE_WITHOUT(recalling_a_launch);
    const bool may_move = !is_over && Clock::now() >= moves_at && !TOWLINE_WITHOUT(changing_streams);
    std::shared_ptr<CopyStream> next = may_move ? try_borrow_stream(device) : nullptr;
    if (!is_over && !next) continue;
    // One that has just started may have left out some of its blocks.
    for (const bool is_recalled = stream->recall(); !is_recalled && !stream->is_idle();) backoff.pause();
    stream.reset();
    stream = next ? std::move(next) : borrow_stream(device, until);
    moves_at = start();
  }
  return stream;
}

// For a GPU that cannot load the kernel. What the copy engines have been given cannot be recalled.
void run_copy_engines(int device, Cursor from, const Shifts& from_shifts, Cursor to, const Shifts& to_shifts,
                      const Until& until, const LastCheck& check) {
  const auto next_run = [](const Cursor& cursor, const Shifts& shifts) {
    const Row run = cursor.peek();
    const Shifts::Entry* entry = shifts.find({run.address, run.length});
    if (entry == nullptr) return Range{run.address, run.length};
    return Range{run.address + entry->value, std::min(run.length, entry->range.end() - run.address)};
  };
  const std::shared_ptr<CopyStream> stream = borrow_stream(device, until);
  for (std::vector<CopyStream::PlainCopy> copies; from.left() > 0;) {
    const Range source = next_run(from, from_shifts);
    const Range destination = next_run(to, to_shifts);
    copies.push_back({destination.offset, source.offset, std::min(source.length, destination.length)});
    from.skip(copies.back().bytes);
    to.skip(copies.back().bytes);
    if (from.left() > 0 && copies.size() < kMostPlainCopies) continue;
    check();
    stream->copy(copies);
    copies.clear();
  }
}

}  // namespace

void copy(int device, const CopyEnd& from, const CopyEnd& to, std::uint64_t bytes, const Until& until) {
  const Range read{from.offset, bytes};
  const Range written{to.offset, bytes};
  Access source(from.layout, read, until);
  Access destination(to.layout, written, until);
  const Shifts& source_shifts = from.mapped != nullptr ? *from.mapped : source.shifts();
  const Shifts& destination_shifts = destination.shifts();

  CopyPlan plan;
  Launch launch{};
  launch.bytes = bytes;
  launch.from = plan.add(from.layout, read, source_shifts);
  if (plan.has_unshifted() && from.mapped != nullptr && !TOWLINE_WITHOUT(mapping_bounds_check))
    malformed("the peer granted memory that is out of bounds");
  const bool reads_in_place = plan.has_unshifted();
  launch.to = plan.add(to.layout, written, destination_shifts);
  if (!plan.fits() || (bytes > kMostBytesUnderAPermit && until.deadline() != kNever)) {
    const std::uint64_t half = bytes / 2;
    copy(device, from, to, half, until);
    return copy(device, {from.layout, from.offset + half, from.mapped}, {to.layout, to.offset + half},
                bytes - half, until);
  }
  const auto check = [&] {
    until.check();
    if (reads_in_place) source.check_before();
    if (plan.has_unshifted()) destination.check_before();
  };

  if (has_kernel(device, until)) {
    const auto is_on_host = [](const CopyEnd& end) {
      return end.mapped == nullptr && end.layout.stretch_at(end.offset).device == kHost;
    };
    constexpr std::uint64_t kBlockBytes = kThreadsPerBlock / kThreadsPerWarp * kTileBytes;
    const std::uint64_t most = is_on_host(from) || is_on_host(to) ? kMostBlocksOverPcie : kMostBlocks;
    const auto stream = run_kernel(device, launch, plan,
                                   std::min(most, (bytes + kBlockBytes - 1) / kBlockBytes), until, check);
    // What is written through a second mapping shows at the first only once the launch has left the GPU.
    if (!destination_shifts.entries().empty()) stream->drain();
  } else {
    run_copy_engines(device, {from.layout, read}, source_shifts, {to.layout, written}, destination_shifts,
                     until, check);
  }
  destination.check_after();
}

}  // namespace towline::cuda
