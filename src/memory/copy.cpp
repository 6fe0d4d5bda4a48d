#include "memory/copy.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "memory/copy_guard.h"
#include "memory/cuda/device_copy.h"
#include "memory/cuda/pinned.h"
#include "memory/cuda/resources.h"
#include "memory/host_copy.h"

namespace towline {
namespace {

using cuda::kBounceBytes;

// Up to here, setting up a kernel costs more than it saves.
constexpr std::uint64_t kLongestPlainCopy = 8 * kKiB;

// Where `range` starts, if the layout is one short run of host memory.
char* short_run(const Layout& layout, Range range) {
  if (layout.size() > kLongestPlainCopy || layout.device() != kHost || !layout.is_one_run()) return nullptr;
  return reinterpret_cast<char*>(layout.bounds().offset + range.offset);
}

// Only the driver could take back what it has been handed, so this is the last check.
void copy_on_gpu(int device, const Cursor& from, const Cursor& to, Time deadline) {
  if (Clock::now() >= deadline) throw permit_lapsed();
  cuda::copy(device, from, to);
}

Range addresses_of(const char* buffer, Range part) {
  return {reinterpret_cast<std::uint64_t>(buffer), part.length};
}

// Calls `work(device, part)` for each part of `range` that lies in one kind of memory.
template <class Work>
void by_device(const Layout& layout, Range range, const Work& work) {
  for (std::uint64_t at = range.offset; at < range.end();) {
    const Layout::Stretch stretch = layout.stretch_at(at);
    const Range part{at, std::min(stretch.end, range.end()) - at};
    work(stretch.device, part);
    at = part.end();
  }
}

// Calls `work(buffer, part)` for each part of `range` that a pinned buffer holds.
template <class Work>
void bouncing(int device, Range range, const Work& work) {
  const std::shared_ptr<char> buffer = cuda::borrow_bounce(device);
  for (std::uint64_t at = range.offset; at < range.end(); at += kBounceBytes) {
    work(buffer.get(), Range{at, std::min(kBounceBytes, range.end() - at)});
  }
}

void download(int device, const Layout& source, Range range, char* buffer) {
  const auto direct = [&](const char* pinned, Range part) {
    const Layout flat = Layout::of_pieces({addresses_of(pinned, part)});
    cuda::copy(device, {source, part}, {flat, {0, part.length}});
  };
  if (cuda::is_pinned(addresses_of(buffer, range))) return direct(buffer, range);
  bouncing(device, range, [&](char* pinned, Range part) {
    direct(pinned, part);
    std::memcpy(buffer + (part.offset - range.offset), pinned, part.length);
  });
}

void upload(int device, const char* buffer, const Layout& destination, Range range, Time deadline) {
  const auto direct = [&](const char* pinned, Range part) {
    const Layout flat = Layout::of_pieces({addresses_of(pinned, part)});
    copy_on_gpu(device, {flat, {0, part.length}}, {destination, part}, deadline);
  };
  if (cuda::is_pinned(addresses_of(buffer, range))) return direct(buffer, range);
  bouncing(device, range, [&](char* pinned, Range part) {
    std::memcpy(pinned, buffer + (part.offset - range.offset), part.length);
    direct(pinned, part);
  });
}

void copy_part(const Layout& source, int from, const Layout& destination, int to, Range range,
               Time deadline) {
  if (from == kHost && to == kHost) {
    return run_guarded(deadline, [&] { host::copy(source, destination, range); });
  }
  const int device = to != kHost ? to : from;
  const auto is_in_reach = [&](const Layout& layout, int where) {
    return where == device || (where == kHost && std::ranges::all_of(layout.extents(range), cuda::is_pinned));
  };
  if (is_in_reach(source, from) && is_in_reach(destination, to)) {
    return copy_on_gpu(device, {source, range}, {destination, range}, deadline);
  }
  bouncing(device, range, [&](char* pinned, Range part) {
    gather(source, part, pinned);
    scatter(pinned, destination, part, deadline);
  });
}

}  // namespace

void gather(const Layout& source, Range range, char* buffer) {
  if (const char* from = short_run(source, range)) {
    return run_guarded(kNever, [&] { std::memcpy(buffer, from, range.length); });
  }
  by_device(source, range, [&](int device, Range part) {
    char* to = buffer + (part.offset - range.offset);
    if (device != kHost) return download(device, source, part, to);
    run_guarded(kNever, [&] { host::gather(source, part, to); });
  });
}

std::string packed(const Layout& source) {
  std::string payload(source.size(), '\0');
  gather(source, {0, source.size()}, payload.data());
  return payload;
}

void scatter(const char* buffer, const Layout& destination, Range range, Time deadline) {
  if (char* to = short_run(destination, range)) {
    return run_guarded(deadline, [&] { std::memcpy(to, buffer, range.length); });
  }
  by_device(destination, range, [&](int device, Range part) {
    const char* from = buffer + (part.offset - range.offset);
    if (device != kHost) return upload(device, from, destination, part, deadline);
    run_guarded(deadline, [&] { host::scatter(from, destination, part); });
  });
}

void copy(const Layout& source, const Layout& destination, Range range, Time deadline) {
  const char* run = destination.device() == kHost ? short_run(source, range) : nullptr;
  if (run != nullptr) return scatter(run, destination, range, deadline);
  by_device(source, range, [&](int from, Range outer) {
    by_device(destination, outer,
              [&](int to, Range part) { copy_part(source, from, destination, to, part, deadline); });
  });
}

std::uint64_t chunk_for(int source_device, int destination_device) {
  if (source_device == kHost && destination_device == kHost) return kMiB;
  return source_device == destination_device ? 64 * kMiB : kBounceBytes;
}

}  // namespace towline
