#include "base/machine.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include <thread>

#include "base/text.h"

namespace towline {

unsigned usable_cores() {
  cpu_set_t mask;
  std::uint64_t cores = ::sched_getaffinity(0, sizeof mask, &mask) == 0
                            ? static_cast<unsigned>(CPU_COUNT(&mask))
                            : std::thread::hardware_concurrency();
  std::uint64_t quota = 0;
  std::uint64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
  return std::max(1U, static_cast<unsigned>(cores));
}

std::uint64_t usable_memory() {
  std::uint64_t bytes = std::numeric_limits<std::uint64_t>::max();
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (std::uint64_t kib = 0; word == "MemAvailable:" && meminfo >> kib) bytes = kib * kKiB;
  }
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::uint64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace towline
