#include "memory/region.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "memory/copy_guard.h"
#include "memory/cuda/buffers.h"
#include "memory/range_set.h"

namespace towline {
namespace {

// CUDA leaves its addresses without access rights. Ascend's driver maps its memory as if the host had it.
bool is_accelerator(std::string_view line) {
  return line.find(" /dev/davinci") != std::string_view::npos ||
         line.find(" /dev/devmm") != std::string_view::npos;
}

class Mappings {
 public:
  Mappings() {
    std::ifstream maps("/proc/self/maps");
    if (!maps)
      fail_errno(Code::kUnavailable, "cannot read /proc/self/maps to tell host memory from a device's");
    for (std::string line; std::getline(maps, line);) {
      const std::optional<Region> mapping = host_mapping(line);
      if (mapping) readable_.add(mapping->range);
      if (mapping && mapping->writable) writable_.add(mapping->range);
    }
  }

  bool allows(Range range, bool writing) const { return (writing ? writable_ : readable_).covers(range); }

 private:
  RangeSet readable_;
  RangeSet writable_;
};

thread_local std::optional<Mappings> last_mappings;

// A futex call has the kernel read a word, or atomically OR it with zero, and reports a fault as an error.
bool can_touch(std::uint64_t address, bool writing) {
  std::uint32_t unused = 0;
  auto* word = reinterpret_cast<std::uint32_t*>(address / sizeof(unused) * sizeof(unused));
  const long result = writing ? ::syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, word,
                                          FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 1))
                              : ::syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, nullptr, &unused, 0);
  return result >= 0 || errno != EFAULT;
}

// Reading the map takes milliseconds in a large process. So the last one counts for memory that it showed as
// writable, if the kernel says that all of that is still mapped, and pages all over it are writable. A
// hole between those is found by the transfer that meets it, which fails.
bool is_still_writable(Range range) {
  const Range pages = pages_around(range);
  if (!was_host_memory(range, true) ||
      ::msync(reinterpret_cast<void*>(pages.offset), pages.length, MS_ASYNC) != 0)
    return false;
  constexpr std::uint64_t kProbes = 8;
  for (std::uint64_t at = 0; at < range.length; at += std::max(4 * kKiB, range.length / kProbes)) {
    if (!can_touch(range.offset + at, true)) return false;
  }
  return can_touch(range.end() - 1, true);
}

Region inspect_one(Range range, bool& has_read_the_map) {
  if (range.length == 0) fail(Code::kInvalidArgument, "the region at ", hex(range.offset), " is empty");
  cuda::Driver* driver = range.end() > range.offset ? cuda::started_driver() : nullptr;
  const auto first = driver != nullptr ? driver->look_up(range.offset) : std::nullopt;
  if (first && !cuda::buffers_under(range, first->device).empty()) return {range, true, first->device};
  if (!has_read_the_map && is_still_writable(range)) return {range, true};
  if (!std::exchange(has_read_the_map, true)) last_mappings.emplace();
  if (!was_host_memory(range, false)) {
    fail(Code::kInvalidArgument, describe(range),
         " are not all host memory of this process, nor all CUDA memory of one GPU that has its pages");
  }
  return {range, was_host_memory(range, true)};
}

}  // namespace

std::optional<Region> host_mapping(std::string_view line) {
  const std::size_t dash = line.find('-');
  const std::size_t space = line.find(' ');
  if (dash > space || space == std::string_view::npos || is_accelerator(line)) return std::nullopt;
  const auto start = to_integer(line.substr(0, dash), 16);
  const auto end = to_integer(line.substr(dash + 1, space - dash - 1), 16);
  const std::string_view rights = line.substr(space + 1);
  if (!start || !end || *end <= *start || !rights.starts_with('r')) return std::nullopt;
  return Region{{*start, *end - *start}, rights.starts_with("rw")};
}

std::vector<Region> inspect(const std::vector<Range>& ranges) {
  bool has_read_the_map = false;
  std::vector<Region> regions(ranges.size());
  std::ranges::transform(ranges, regions.begin(),
                         [&](Range range) { return inspect_one(range, has_read_the_map); });
  guard_copies();
  return regions;
}

bool was_host_memory(Range range, bool writing) {
  return last_mappings && last_mappings->allows(range, writing);
}

bool is_accessible(Range range, bool writing) {
  constexpr std::uint64_t kSmallestPage = 4096;
  if (range.length == 0) return true;
  const std::uint64_t last = range.offset + range.length - 1;
  return can_touch(range.offset, writing) &&
         (range.offset / kSmallestPage == last / kSmallestPage || can_touch(last, writing));
}

}  // namespace towline
