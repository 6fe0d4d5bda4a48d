#include "memory/region.h"

#include <algorithm>
#include <charconv>
#include <fstream>

#include "base/error.h"
#include "memory/cuda/driver.h"
#include "memory/registry.h"

namespace towline {
namespace {

// CUDA leaves its addresses without access rights. Ascend's driver maps its memory as if the host had it.
bool is_accelerator(std::string_view line) {
  return line.find(" /dev/davinci") != std::string_view::npos ||
         line.find(" /dev/devmm") != std::string_view::npos;
}

class Mappings {
 public:
  // Lines look like "7f00-7f80 rw-p 00000000 00:00 0 path".
  Mappings() {
    std::ifstream maps("/proc/self/maps");
    if (!maps)
      fail_errno(Code::kUnavailable, "cannot read /proc/self/maps to tell host memory from a device's");
    for (std::string line; std::getline(maps, line);) {
      const std::size_t dash = line.find('-');
      const std::size_t space = line.find(' ');
      if (dash > space || space == std::string::npos || is_accelerator(line)) continue;
      const std::string_view text = line;
      const std::uint64_t start = hexadecimal(text.substr(0, dash));
      const Range range{start, hexadecimal(text.substr(dash + 1, space - dash - 1)) - start};
      if (text.substr(space).starts_with(" r")) readable_.add(range);
      if (text.substr(space).starts_with(" rw")) writable_.add(range);
    }
  }

  Region region(Range range) const {
    if (range.length == 0) fail(Code::kInvalidArgument, "the region at ", hex(range.offset), " is empty");
    if (const auto device = cuda_ != nullptr ? cuda_->device_of(range) : std::nullopt)
      return {range, true, *device};
    if (!readable_.covers(range)) {
      fail(Code::kInvalidArgument, describe(range),
           " are not all host memory of this process, nor all CUDA memory of one GPU");
    }
    return {range, writable_.covers(range)};
  }

 private:
  static std::uint64_t hexadecimal(std::string_view digits) {
    std::uint64_t number = 0;
    std::from_chars(digits.begin(), digits.end(), number, 16);
    return number;
  }

  cuda::Driver* cuda_ = cuda::started_driver();
  Registry readable_;
  Registry writable_;
};

}  // namespace

std::vector<Region> inspect(const std::vector<Range>& ranges) {
  const Mappings mappings;
  std::vector<Region> regions(ranges.size());
  std::ranges::transform(ranges, regions.begin(), [&](Range range) { return mappings.region(range); });
  return regions;
}

}  // namespace towline
