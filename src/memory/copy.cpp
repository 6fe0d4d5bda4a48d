#include "memory/copy.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "memory/cuda/device_copy.h"
#include "memory/cuda/pinned.h"
#include "memory/cuda/resources.h"
#include "memory/host_copy.h"

namespace towline {
namespace {

using cuda::kBounceBytes;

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

void upload(int device, const char* buffer, const Layout& destination, Range range) {
  const auto direct = [&](const char* pinned, Range part) {
    const Layout flat = Layout::of_pieces({addresses_of(pinned, part)});
    cuda::copy(device, {flat, {0, part.length}}, {destination, part});
  };
  if (cuda::is_pinned(addresses_of(buffer, range))) return direct(buffer, range);
  bouncing(device, range, [&](char* pinned, Range part) {
    std::memcpy(pinned, buffer + (part.offset - range.offset), part.length);
    direct(pinned, part);
  });
}

void copy_part(const Layout& source, int from, const Layout& destination, int to, Range range) {
  if (from == kHost && to == kHost) return host::copy(source, destination, range);
  const int device = to != kHost ? to : from;
  const auto is_in_reach = [device](const Layout& layout, int where) {
    return where == device || (where == kHost && std::ranges::all_of(layout.extents(), cuda::is_pinned));
  };
  if (is_in_reach(source, from) && is_in_reach(destination, to)) {
    return cuda::copy(device, {source, range}, {destination, range});
  }
  bouncing(device, range, [&](char* pinned, Range part) {
    gather(source, part, pinned);
    scatter(pinned, destination, part);
  });
}

}  // namespace

void gather(const Layout& source, Range range, char* buffer) {
  by_device(source, range, [&](int device, Range part) {
    char* to = buffer + (part.offset - range.offset);
    device == kHost ? host::gather(source, part, to) : download(device, source, part, to);
  });
}

std::string packed(const Layout& source) {
  std::string payload(source.size(), '\0');
  gather(source, {0, source.size()}, payload.data());
  return payload;
}

void scatter(const char* buffer, const Layout& destination, Range range) {
  by_device(destination, range, [&](int device, Range part) {
    const char* from = buffer + (part.offset - range.offset);
    device == kHost ? host::scatter(from, destination, part) : upload(device, from, destination, part);
  });
}

void copy(const Layout& source, const Layout& destination, Range range) {
  by_device(source, range, [&](int from, Range outer) {
    by_device(destination, outer,
              [&](int to, Range part) { copy_part(source, from, destination, to, part); });
  });
}

std::uint64_t chunk_for(int source_device, int destination_device) {
  if (source_device == kHost && destination_device == kHost) return kMiB;
  return source_device == destination_device ? 64 * kMiB : kBounceBytes;
}

}  // namespace towline
