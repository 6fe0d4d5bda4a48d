#include "transport/rdma/fabric.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "memory/cuda/driver.h"
#include "memory/scratch.h"

namespace towline::rdma {
namespace {

Range whole_pages(Range addresses) {
  const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  const std::uint64_t first = addresses.offset / page * page;
  return {first, (addresses.end() - first + page - 1) / page * page};
}

// By dma-buf, or else by the kernel module that lets the NIC's driver pin a GPU's pages.
Key enrol_device_memory(Nic& nic, const Fd& file, Range addresses, Rights access) {
  Key key;
  if (file && !attempt([&] { key = nic.enrol(file, whole_pages(addresses), access); })) return key;
  if (const Outcome problem = attempt([&] { key = nic.enrol(addresses, access); })) {
    fail(Code::kUnavailable, problem->what(),
         "; GPUDirect needs dma-buf (NVIDIA's open kernel modules and Linux 5.12) or nvidia-peermem");
  }
  return key;
}

void extend(wire::Reach& reach, wire::Window window, const std::vector<std::uint8_t>& distances) {
  reach.windows.push_back(std::move(window));
  reach.distances.resize(distances.size());
  for (std::size_t nic = 0; nic < distances.size(); ++nic)
    reach.distances[nic] = std::max(reach.distances[nic], distances[nic]);
}

}  // namespace

wire::Reach reach_of(const ExportSet& exports) {
  wire::Reach reach;
  for (const auto& one : exports) {
    const Enrolment& enrolment = dynamic_cast<const MemoryKeys&>(*one).enrolment;
    extend(reach, enrolment.window(one->addresses, &Key::local), enrolment.distances);
  }
  return reach;
}

wire::Reach reach_of(const wire::RemoteKeys& keys) {
  wire::Reach reach;
  for (const wire::RemoteRegion& region : keys) {
    if (!region.is(Export::Kind::kVerbs)) return {};
    wire::Window window{region.addresses};
    std::vector<std::uint8_t> distances;
    for (std::string_view rest = region.bytes; rest.size() > sizeof(Key::remote);
         rest.remove_prefix(1 + sizeof(Key::remote))) {
      distances.push_back(static_cast<std::uint8_t>(rest[0]));
      std::memcpy(&window.keys.emplace_back(), &rest[1], sizeof(Key::remote));
    }
    extend(reach, std::move(window), distances);
  }
  return reach;
}

wire::Window Enrolment::window(Range addresses, std::uint32_t Key::* which) const {
  wire::Window opened{addresses};
  for (const Key& key : keys) opened.keys.push_back(key.*which);
  return opened;
}

Fabric::Fabric(Nics nics, const LeaseBoard& board, const Options& options)
    : log_(options.log),
      board_(board.shared()),
      ports_{.board = {board_->addresses()}, .incarnation = board.incarnation()} {
  for (std::shared_ptr<Nic>& nic : nics.usable) {
    const Outcome problem = attempt([&] {
      // With the right to write, the kernel pins the very pages that this process goes on changing.
      board_keys_.push_back(nic->enrol(board_->addresses(), {.lend = true, .fill = true}));
    });
    if (problem) {
      nics.problems.emplace_back(problem->what());
      continue;
    }
    ports_.ports.push_back(nic->port());
    ports_.board.keys.push_back(board_keys_.back().remote);
    places_.push_back(Place::of_device(nic->location()));
    nics_.push_back(std::move(nic));
  }
  for (const std::string& problem : nics.problems) problems_ += cat(problems_.empty() ? "" : ". ", problem);
  if (nics_.empty()) fail(Code::kUnavailable, problems_);
}

Enrolment Fabric::enrol(Range addresses, int device, Rights access) const {
  const bool on_gpu = device != kHost;
  const Fd file = on_gpu ? cuda::driver().share_with_nic(device, addresses, whole_pages(addresses)) : Fd();
  Enrolment enrolment{std::vector<Key>(nics_.size()), {}, access};
  Outcome problem;
  bool has_any = false;
  for (std::size_t at = 0; at < nics_.size(); ++at) {
    Key& key = enrolment.keys[at];
    const Outcome own = attempt([&] {
      key = on_gpu ? enrol_device_memory(*nics_[at], file, addresses, access)
                   : nics_[at]->enrol(addresses, access);
    });
    if (own) problem = own;
    has_any = has_any || !own;
  }
  if (problem && !has_any) throw Error(*problem);
  if (problem) enrolment.problem = problem->what();

  // Only now are a host's pages sure to exist.
  const Place place = on_gpu ? Place::of_device("/sys/bus/pci/devices/" + cuda::driver().bus_id(device))
                             : Place::of_host_memory(addresses.offset);
  // Striping waits for its slowest NIC, so one that is much slower, such as a management port, is the last
  // resort.
  constexpr std::uint8_t kSlow = 8;
  const unsigned fastest = std::ranges::max(nics_, {}, &Nic::gigabits)->gigabits();
  for (std::size_t at = 0; at < nics_.size(); ++at) {
    const bool is_slow = nics_[at]->gigabits() != 0 && 2 * nics_[at]->gigabits() < fastest;
    enrolment.distances.push_back(enrolment.keys[at].owner
                                      ? distance(places_[at], place) + (is_slow ? kSlow : 0)
                                      : wire::Reach::kNoKey);
  }
  return enrolment;
}

std::shared_ptr<MemoryKeys> Fabric::register_memory(Range addresses, int device, bool lend) const {
  auto made = std::make_shared<MemoryKeys>(Export::Kind::kVerbs, addresses, device);
  Enrolment& enrolment = made->enrolment;
  const Outcome problem = attempt([&] { enrolment = enrol(addresses, device, {lend, true}); });
  // Memory that is mapped read-only can still be a source.
  if (problem && (!lend || attempt([&] { enrolment = enrol(addresses, device, {lend, false}); })))
    throw Error(*problem);
  made->is_writable = !problem;
  made->problem = enrolment.problem;
  for (std::size_t nic = 0; lend && nic < nics_.size(); ++nic) {
    made->bytes += static_cast<char>(enrolment.distances[nic]);
    made->bytes.append(reinterpret_cast<const char*>(&enrolment.keys[nic].remote), sizeof(Key::remote));
  }
  return made;
}

Buffer Fabric::buffer(int device, std::uint64_t bytes, bool lend) const {
  Buffer made{scratch(device, bytes)};
  if (lend) std::memset(made.memory.get(), 0, bytes);  // Its key opens all of it.
  made.enrolment = enrol(made.addresses({0, bytes}), kHost, {lend, true});
  return made;
}

void Fabric::warn(const std::string& message) const {
  if (log_) log_(LogLevel::kWarning, message);
}

void Fabric::report(Stats& stats) const {
  stats.rdma = "available: ";
  for (std::size_t at = 0; at < nics_.size(); ++at) {
    stats.rdma += cat(at == 0 ? "" : ", ", nics_[at]->port().name);
    stats.bytes_by_nic[nics_[at]->port().name] = bytes_read.at(at);
    stats.nics.push_back(nics_[at]->facts());
  }
  if (!problems_.empty()) stats.rdma += ". " + problems_;
  stats.rdma_problem = problems_;
  stats.rdma_reads_abandoned = reads_abandoned;
  stats.rdma_pairs_fenced = pairs_fenced;
}

}  // namespace towline::rdma
