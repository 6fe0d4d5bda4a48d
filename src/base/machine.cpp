#include "base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

#include "base/crypto.h"
#include "base/text.h"

namespace towline {
namespace {

bool lists(const std::string& names, const std::string& name) {
  return (',' + names + ',').find(',' + name + ',') != std::string::npos;
}

struct Membership {
  std::string path;
  bool is_v1 = false;
};

// Lines are "id:controllers:path". A controller that no hierarchy of version 1 names belongs to version 2.
Membership membership(const std::string& controller) {
  Membership unified;
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, names, path;
       std::getline(file, id, ':') && std::getline(file, names, ':') && std::getline(file, path);) {
    if (lists(names, controller)) return {path, true};
    if (names.empty()) unified.path = path;
  }
  return unified;
}

// The folder of this process's cgroup, and those of the ancestors that it can see. A container's mount may
// start anywhere in the hierarchy.
std::vector<std::string> cgroup_folders(const std::string& controller) {
  const Membership member = membership(controller);
  std::vector<std::string> folders;
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const std::size_t dash = line.find(" - cgroup");
    if (dash == std::string::npos) continue;
    std::string skipped;
    std::string root;
    std::string folder;
    std::string type;
    std::string options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> folder;
    std::istringstream(line.substr(dash)) >> skipped >> type >> skipped >> options;
    if (member.is_v1 ? type != "cgroup" || !lists(options, controller) : type != "cgroup2") continue;
    if (root == "/") root.clear();
    if (!(member.path + '/').starts_with(root + '/')) continue;
    folders.push_back(folder);
    std::istringstream below(member.path.substr(root.size()));
    for (std::string name; std::getline(below, name, '/') && name != "..";) {
      if (!name.empty()) folders.push_back(folders.back() + '/' + name);
    }
  }
  return folders;
}

// Nothing for "max" and -1, which mean that there is no limit.
std::optional<std::uint64_t> number_in(const std::string& path, int position = 0) {
  std::ifstream file(path);
  std::string word;
  for (int read = 0; read <= position; ++read) {
    if (!(file >> word)) return std::nullopt;
  }
  return to_integer(word);
}

// What the kernel cannot drop; shared memory is on these lists too. Version 1 has the sums over a cgroup's
// descendants under names of their own.
std::uint64_t held_in(const std::string& folder) {
  std::uint64_t own = 0;
  std::uint64_t total = 0;
  std::ifstream stat(folder + "/memory.stat");
  std::string name;
  for (std::uint64_t bytes = 0; stat >> name >> bytes;) {
    if (name.ends_with("active_anon") || name.ends_with("unevictable")) {
      (name.starts_with("total_") ? total : own) += bytes;
    }
  }
  return std::max(own, total);
}

std::uint64_t id_on_this_machine(std::string_view place) {
  std::uint64_t id = 0;
  hmac_sha256(boot_id(), place).copy(reinterpret_cast<char*>(&id), sizeof id);
  return id;
}

}  // namespace

unsigned allowed_cores() {
  cpu_set_t mask;
  return ::sched_getaffinity(0, sizeof mask, &mask) == 0 ? static_cast<unsigned>(CPU_COUNT(&mask))
                                                         : std::thread::hardware_concurrency();
}

void hop_to(unsigned core) {
  if (core >= CPU_SETSIZE || ::sched_getcpu() == static_cast<int>(core)) return;
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0 || !CPU_ISSET(core, &allowed)) return;
  cpu_set_t only{};
  CPU_SET(core, &only);
  if (::sched_setaffinity(0, sizeof only, &only) == 0) ::sched_setaffinity(0, sizeof allowed, &allowed);
}

unsigned usable_cores() {
  std::uint64_t cores = allowed_cores();
  const auto cap = [&](std::optional<std::uint64_t> quota, std::optional<std::uint64_t> period) {
    if (quota && period && *period > 0) cores = std::min(cores, (*quota + *period - 1) / *period);
  };
  for (const std::string& folder : cgroup_folders("cpu")) {
    cap(number_in(folder + "/cpu.max"), number_in(folder + "/cpu.max", 1));
    cap(number_in(folder + "/cpu.cfs_quota_us"), number_in(folder + "/cpu.cfs_period_us"));
  }
  return std::max(1U, static_cast<unsigned>(cores));
}

const std::string& boot_id() {
  static const std::string& id = *[] {
    auto read = std::make_unique<std::string>();
    std::ifstream("/proc/sys/kernel/random/boot_id") >> *read;
    return read.release();
  }();
  return id;
}

std::uint64_t host_id(const std::string& socket_dir) {
  struct stat place{};
  if (::stat(socket_dir.empty() ? "/proc/thread-self/ns/net" : socket_dir.c_str(), &place) != 0)
    return random_id();
  return id_on_this_machine(cat(place.st_dev, ' ', place.st_ino));
}

std::uint64_t machine_id() {
  static const std::uint64_t id = id_on_this_machine("");
  return id;
}

void raise_descriptor_limit() {
  // Children inherit it, and some programs close every number up to it, so it stops short of a hard limit
  // that may be a billion.
  constexpr rlim_t kEnough = 65536;
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= kEnough) return;
  files.rlim_cur = std::min(files.rlim_max, kEnough);
  ::setrlimit(RLIMIT_NOFILE, &files);
}

UsableMemory usable_memory() {
  UsableMemory usable{std::numeric_limits<std::uint64_t>::max()};
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (std::uint64_t kib = 0; word == "MemAvailable:" && meminfo >> kib) usable.bytes = kib * kKiB;
  }
  // Past memory.high nothing is killed, but a process that cannot give pages back all but stops.
  for (const std::string& folder : cgroup_folders("memory")) {
    for (const char* name : {"/memory.max", "/memory.high", "/memory.limit_in_bytes"}) {
      const auto limit = number_in(folder + name);
      if (!limit) continue;
      const std::uint64_t left = *limit - std::min(*limit, held_in(folder));
      if (left < usable.bytes) usable = {left, folder + name, *limit};
    }
  }
  return usable;
}

}  // namespace towline
