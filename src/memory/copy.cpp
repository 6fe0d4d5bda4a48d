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

Layout flat(const char* buffer, Range part, int device) {
  return Layout::of_run({reinterpret_cast<std::uint64_t>(buffer), part.length}, device);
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

// Each end lies in one kind of memory, and at least one on a GPU. What that cannot reach goes through a
// pinned buffer.
void copy_with_gpu(const cuda::CopyEnd& from, const cuda::CopyEnd& to, std::uint64_t bytes,
                   const Until& until) {
  const auto device_of = [](const cuda::CopyEnd& end) { return end.layout.stretch_at(end.offset).device; };
  const int device = device_of(to) != kHost ? device_of(to) : device_of(from);
  const auto is_in_reach = [&](const cuda::CopyEnd& end) {
    if (device_of(end) != kHost) return device_of(end) == device;
    return cuda::is_pinned(end.layout.bounds()) ||
           std::ranges::all_of(end.layout.extents({end.offset, bytes}), cuda::is_pinned);
  };
  if (is_in_reach(from) && is_in_reach(to)) return cuda::copy(device, from, to, bytes, until);
  const std::shared_ptr<char> pinned = cuda::borrow_bounce(device, until);
  for (std::uint64_t done = 0; done < bytes; done += kBounceBytes) {
    const std::uint64_t length = std::min(kBounceBytes, bytes - done);
    gather(from.layout, {from.offset + done, length}, pinned.get(), until);
    scatter(pinned.get(), to.layout, {to.offset + done, length}, until);
  }
}

}  // namespace

void gather(const Layout& source, Range range, char* buffer, const Until& until, int device) {
  if (const char* from = device == kHost ? short_run(source, range) : nullptr) {
    return run_guarded(kNever, [&] { std::memcpy(buffer, from, range.length); });
  }
  by_device(source, range, [&](int from, Range part) {
    char* to = buffer + (part.offset - range.offset);
    if (from == kHost && device == kHost) return run_guarded(kNever, [&] { host::gather(source, part, to); });
    copy_with_gpu({source, part.offset}, {flat(to, part, device), 0}, part.length, until);
  });
}

std::string packed(const Layout& source) {
  std::string payload(source.size(), '\0');
  gather(source, {0, source.size()}, payload.data());
  return payload;
}

void scatter(const char* buffer, const Layout& destination, Range range, const Until& until, int device) {
  if (char* to = device == kHost ? short_run(destination, range) : nullptr) {
    return run_guarded(until.deadline(), [&] { std::memcpy(to, buffer, range.length); });
  }
  by_device(destination, range, [&](int to, Range part) {
    const char* from = buffer + (part.offset - range.offset);
    if (to == kHost && device == kHost)
      return run_guarded(until.deadline(), [&] { host::scatter(from, destination, part); });
    copy_with_gpu({flat(from, part, device), 0}, {destination, part.offset}, part.length, until);
  });
}

void copy(const Layout& source, const Layout& destination, Range range, const Until& until) {
  const char* run = destination.device() == kHost ? short_run(source, range) : nullptr;
  if (run != nullptr) return scatter(run, destination, range, until);
  by_device(source, range, [&](int from, Range outer) {
    by_device(destination, outer, [&](int to, Range part) {
      if (from == kHost && to == kHost)
        return run_guarded(until.deadline(), [&] { host::copy(source, destination, part); });
      copy_with_gpu({source, part.offset}, {destination, part.offset}, part.length, until);
    });
  });
}

std::uint64_t chunk_for(int source_device, int destination_device) {
  if (source_device == kHost && destination_device == kHost) return kMiB;
  return source_device == destination_device ? 512 * kMiB : kBounceBytes;
}

}  // namespace towline
