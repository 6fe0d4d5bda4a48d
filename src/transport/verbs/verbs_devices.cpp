#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/fd.h"
#include "base/safeguard.h"
#include "transport/verbs/ibverbs.h"

namespace towline::verbs {
namespace {

// Before Linux 5.12 a parent that writes after a fork gets new pages, while its NIC goes on with the old.
std::optional<std::string> prepare_for_forks() {
  const bool is_needless = ibverbs().fork_status != nullptr && ibverbs().fork_status() == 2;
  if (is_needless || ibverbs().fork_init == nullptr || ibverbs().fork_init() == 0) return std::nullopt;
  return "a fork may corrupt transfers, as memory was registered before Towline started; set "
         "RDMAV_FORK_SAFE=1";
}

// A provider maps its doorbells and queues at times of its own, and each mapping keeps the device open.
void withhold_device_mappings() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/infiniband/uverbs") == std::string::npos) continue;
    std::size_t digits = 0;
    const std::uint64_t start = std::stoull(line, &digits, 16);
    ::madvise(reinterpret_cast<void*>(start), std::stoull(line.substr(digits + 1), nullptr, 16) - start,
              MADV_DONTFORK);
  }
}

// A child that kept the device open would keep all that a killed parent had registered.
std::shared_ptr<ibv_context> own_device(ibv_context* opened) {
  if (TOWLINE_WITHOUT(closing_verbs_in_a_child)) return owned(opened, ibverbs().close_device, nullptr);
  [[maybe_unused]] static const int once =
      ::pthread_atfork([] { attempt(withhold_device_mappings); }, nullptr, nullptr);
  close_in_children(opened->cmd_fd, true);
  close_in_children(opened->async_fd, true);
  const auto close = [](ibv_context* last) {
    const auto no_fork = hold_off_forks();
    close_in_children(last->cmd_fd, false);
    close_in_children(last->async_fd, false);
    return ibverbs().close_device(last);
  };
  return owned<ibv_context>(opened, close, nullptr);
}

// Like machines then agree on which NIC is the first, which they may not by name. Devices in software have no
// address, and go by name.
std::pair<std::string, std::string> order_of(ibv_device* device) {
  std::error_code absent;
  const auto pci = std::filesystem::canonical(std::filesystem::path(device->ibdev_path) / "device", absent);
  const bool is_pci = !absent && pci.native().find("/pci") != std::string::npos;
  return {is_pci ? pci.filename().native() : "~", ibverbs().get_device_name(device)};
}

void raise_locked_memory_limit() {
  rlimit locked{};
  if (::getrlimit(RLIMIT_MEMLOCK, &locked) != 0 || locked.rlim_cur == locked.rlim_max) return;
  locked.rlim_cur = locked.rlim_max;
  ::setrlimit(RLIMIT_MEMLOCK, &locked);
}

class Finder {
 public:
  explicit Finder(const Options& options) : options_(options) {
    for (const std::string& name : options.device_name) unmatched_.push_back(fold(name));
  }

  void consider(ibv_device& device) {
    const std::string name = ibverbs().get_device_name(&device);
    add_to_list(present_, name);
    const auto names_it = [&](const std::string& wanted) {
      return fold(wanted) == fold(name) || fold(wanted).starts_with(fold(name) + ':');
    };
    if (!options_.device_name.empty() && std::ranges::none_of(options_.device_name, names_it)) return;
    std::erase(unmatched_, fold(name));
    note([&] { open(device, name); });
  }

  Nics finish() {
    for (const std::string& name : unmatched_) {
      found_.problems.push_back(
          cat("device_name has ", quote(name), ", but this machine has only ", present_));
    }
    found_.events = watch_devices(std::move(watched_));
    return std::move(found_);
  }

 private:
  template <class Work>
  void note(const Work& work) {
    if (const Outcome problem = attempt(work)) found_.problems.emplace_back(problem->what());
  }

  void open(ibv_device& device, const std::string& name) {
    if (device.transport_type != IBV_TRANSPORT_IB) {
      fail(Code::kUnavailable, name, " is neither InfiniBand nor RoCE; Towline does not use EFA or iWARP");
    }
    ibv_context* opened = ibverbs().open_device(&device);
    if (const int number = errno; opened == nullptr) {
      fail(Code::kUnavailable, "cannot open ", name, ": ", errno_text(number),
           hint("this process needs access to /dev/infiniband"));
    }
    const auto context = own_device(opened);
    ibv_device_attr limits{};
    if (const int failure = ibverbs().query_device(opened, &limits)) {
      fail_errno(Code::kUnavailable, cat("cannot query ", name), failure);
    }
    ibv_pd* allocated = ibverbs().alloc_pd(opened);
    if (const int number = errno; allocated == nullptr) fail_to_allocate(cat("cannot use ", name), number);
    const auto domain = owned(allocated, ibverbs().dealloc_pd, context);

    watched_.push_back({context, {}});
    for (unsigned number = 1; number <= limits.phys_port_cnt; ++number) {
      const std::string full = cat(name, ':', number);
      std::erase(unmatched_, fold(full));
      if (!is_wanted(name) && !is_wanted(full)) continue;
      const std::string& port = watched_.back().ports[static_cast<int>(number)] =
          limits.phys_port_cnt == 1 ? name : full;
      note([&] {
        if (found_.usable.size() == wire::kMaxNics) {
          fail(Code::kUnavailable, name, " is past the limit of ", wire::kMaxNics, " NICs",
               hint("choose with device_name"));
        }
        found_.usable.push_back(open_port(domain, limits, static_cast<std::uint8_t>(number), port, options_));
      });
    }
  }

  bool is_wanted(const std::string& name) const {
    return options_.device_name.empty() || std::ranges::any_of(options_.device_name, [&](const auto& wanted) {
             return fold(wanted) == fold(name);
           });
  }

  const Options& options_;
  std::vector<std::string> unmatched_;
  std::string present_;
  std::vector<WatchedDevice> watched_;
  Nics found_;
};

}  // namespace

const Ibverbs& ibverbs() {
  static const Ibverbs loaded;
  return loaded;
}

void fail_to_allocate(std::string_view what, int number) {
  rlimit locked{};
  const bool is_limited = ::getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY;
  if (!is_limited || (number != ENOMEM && number != EPERM && number != EAGAIN)) {
    fail_errno(Code::kUnavailable, what, number);
  }
  fail(Code::kUnavailable, what, ": ", errno_text(number),
       hint("locked memory is limited to ", format_size(locked.rlim_cur),
            ", so raise that: ulimit -l unlimited, or LimitMEMLOCK=infinity in the container runtime's "
            "service. IPC_LOCK lifts it only for root"));
}

Nics open_nics(const Options& options) {
  const auto no_fork = hold_off_forks();
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibverbs().get_device_list(&count),
                                                                  ibverbs().free_device_list);
  if (!list || count <= 0) {
    fail(Code::kUnavailable, Reason::kDevice, "this machine has no RDMA device",
         hint("load the NIC's driver, install its provider (ibverbs-providers), and give a container "
              "/dev/infiniband"));
  }
  std::vector<ibv_device*> devices(list.get(), list.get() + count);
  std::ranges::sort(devices, {}, order_of);
  raise_locked_memory_limit();
  const std::optional<std::string> fork_problem = prepare_for_forks();
  Finder finder(options);
  for (ibv_device* device : devices) finder.consider(*device);
  Nics found = finder.finish();
  if (fork_problem) found.problems.push_back(*fork_problem);
  return found;
}

}  // namespace towline::verbs
