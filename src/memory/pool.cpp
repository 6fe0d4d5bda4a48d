#include "memory/pool.h"

#include <algorithm>

#include "base/machine.h"
#include "base/options.h"
#include "base/threads.h"
#include "memory/allocator.h"
#include "memory/cuda/own_memory.h"
#include "memory/cuda/pinned.h"
#include "memory/pool_mappings.h"

namespace towline {
namespace {

// The kernel would map any size, and kill the process when it is filled.
void check_fits(std::uint64_t pool, std::uint64_t missing) {
  const UsableMemory usable = usable_memory();
  // For the pool's page tables, and the node's stacks and buffers.
  const std::uint64_t overhead = std::min(usable.bytes, usable.bytes / 128 + 16 * kMiB);
  if (missing <= usable.bytes - overhead) return;
  fail(Code::kUnavailable, Reason::kTooLarge, "pool is ", format_size(pool),
       ", but this process may use only ", format_size(usable.bytes - overhead), " more for it",
       hint("lower pool (TOWLINE_POOL)", usable.limit_file.empty()
                                             ? ""
                                             : cat(", or raise the memory limit of ",
                                                   format_size(usable.limit), " in ", usable.limit_file)));
}

}  // namespace

Pool::Pool(const Options& options) {
  const std::uint64_t bytes = Allocator::rounded(options.pool);
  if (const std::optional<int> named = parse_device(options.device); named != kHost && bytes > 0) {
    const Outcome problem = attempt([&] {
      device_ = named ? *named : cuda::driver().device_in_use().value_or(0);
      cuda::Allocation memory = cuda::allocate_own(device_, bytes);
      addresses_ = memory.addresses;
      hold_ = std::move(memory.owner);
    });
    if (problem && problem->reason() == Reason::kTooLarge)
      fail(problem->code(), "device: ", *problem,
           hint("lower pool (TOWLINE_POOL), or leave more of the GPU's memory free"));
    if (problem) fail(problem->code(), "device: ", *problem);
    return;
  }
  if (options.pool > 0) check_fits(options.pool, options.pool);
  shared_ = SharedMemory::create("towline-pool", bytes);
  addresses_ = shared_->addresses();
  pool_mappings::add(addresses_, shared_->file());
}

Pool::~Pool() {
  if (shared_) pool_mappings::remove(addresses_);
  if (hold_)
    attempt([this] {
      release_in_background(std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
          std::move(shared_), std::move(hold_)));
    });
}

Layout Pool::layout(const Slot& slot, const Manifest& manifest) const {
  std::vector<Segment> segments;
  for (const Range tensor : manifest.placement()) {
    const auto add = [&](Range piece) {
      segments.push_back({addresses_.offset + piece.offset, piece.length, {}, device_});
    };
    if (slot.is_scattered()) {
      std::ranges::for_each(slot.scattered->extents.under(tensor), add);
    } else if (tensor.length > 0) {
      add({slot.first.offset + tensor.offset, tensor.length});
    }
  }
  return Layout(std::move(segments));
}

char* Pool::address(const Slot& slot) const {
  if (!slot.is_scattered()) return data() + slot.first.offset;
  Slot::Scattered& scattered = *slot.scattered;
  const std::lock_guard lock(scattered.mutex);
  if (!scattered.mapping) scattered.mapping = pool_mappings::map_side_by_side(addresses_, scattered.extents);
  return scattered.mapping.get();
}

Layout Pool::locate(Layout layout) const {
  if (!pool_mappings::has_side_by_side()) return layout;
  std::vector<Segment> segments;
  bool has_moved = false;
  for (std::size_t index = 0; Segment& segment : layout.segments()) {
    const Range bounds = layout.extents()[index++];
    // Tensors may repeat, so their pieces need a bound of their own.
    const bool may_split = segment.axes.empty() && segments.size() < 2 * kMaxTensors;
    const auto extents = pool_mappings::extents_under(addresses_, bounds, may_split ? kMaxTensors : 1);
    has_moved = has_moved || !extents.empty();
    if (extents.size() > 1) {
      for (const Range extent : extents) segments.push_back({extent.offset, extent.length, {}});
      continue;
    }
    if (!extents.empty()) segment.base += extents.front().offset - bounds.offset;
    segments.push_back(std::move(segment));
  }
  return has_moved ? Layout(std::move(segments)) : layout;
}

std::vector<Range> Pool::part_of(const Layout& layout) const {
  std::vector<Range> bounds;
  for (const Range extent : layout.extents()) {
    if (addresses_.contains(extent) || pool_mappings::has_side_by_side()) bounds.push_back(extent);
  }
  // Tensors that interleave have almost the same bounds, and each would list the same extents.
  std::ranges::sort(bounds, {}, &Range::offset);
  std::vector<Range> inside;
  std::uint64_t done = 0;
  for (const Range next : bounds) {
    if (next.end() <= done) continue;
    const Range rest{std::max(done, next.offset), next.end() - std::max(done, next.offset)};
    done = rest.end();
    if (addresses_.contains(rest)) inside.push_back(rest);
    std::ranges::copy(pool_mappings::extents_under(addresses_, rest), std::back_inserter(inside));
  }
  return inside;
}

// Other processes may have taken the memory since the start.
void Pool::prefault(const std::function<bool()>& goes_on) {
  constexpr std::uint64_t kStep = 32 * kMiB;
  for (std::uint64_t at = 0; shared_ && at < addresses_.length && goes_on(); at += kStep) {
    const Range part{at, std::min(kStep, addresses_.length - at)};
    check_fits(addresses_.length,
               addresses_.length - std::clamp(shared_->resident_bytes(), at, addresses_.length));
    shared_->prefault(part);
  }
}

Outcome Pool::pin(int device) {
  Outcome problem;
  std::call_once(pinning_, [&] {
    if (!shared_) return;
    problem = attempt([&] { hold_ = cuda::pin(device, addresses_); });
    is_pinned_ = !problem;
  });
  return problem;
}

}  // namespace towline
