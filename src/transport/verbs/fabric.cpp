#include "transport/verbs/fabric.h"

#include <unistd.h>

#include <algorithm>

#include "memory/cuda/driver.h"
#include "memory/scratch.h"

namespace towline::verbs {
namespace {

constexpr std::uint64_t kInboxBytes =
    Fabric::kMostPairs * QueuePair::kChains * sizeof(std::uint64_t) + Fabric::kProbeBytes;
// Added to the distance of a NIC that is much slower than the others, such as a management port.
constexpr std::uint8_t kLastResort = 8;

Range whole_pages(Range addresses) {
  const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  const std::uint64_t first = addresses.offset / page * page;
  return {first, (addresses.end() - first + page - 1) / page * page};
}

// A GPU's memory goes by dma-buf, or else by the kernel module that lets the NIC's driver pin its pages.
Registration register_with(Nic& nic, const MemoryKeys& keys, Rights rights, const Fd& dma_buf) {
  Registration made;
  if (dma_buf && !attempt([&] { made = nic.register_memory(whole_pages(keys.addresses), rights, dma_buf); }))
    return made;
  const Outcome problem = attempt([&] { made = nic.register_memory(keys.addresses, rights, {}); });
  if (!problem) return made;
  if (keys.device == kHost) throw Error(*problem);
  fail(Code::kUnavailable, *problem,
       hint("GPUDirect needs dma-buf (NVIDIA's open kernel modules and Linux 5.12) or nvidia-peermem"));
}

}  // namespace

Fabric::Fabric(Nics nics, const LeaseBoard& board, const Options& options, std::size_t many_pairs)
    : log_(options.log),
      many_pairs_(many_pairs),
      board_(board.shared()),
      inbox_memory_(scratch(kHost, kInboxBytes)),
      ports_{.board = {board_->addresses(), 0, static_cast<std::uint8_t>(Export::Kind::kVerbs)},
             .incarnation = board.incarnation()},
      inbox_{{reinterpret_cast<std::uint64_t>(inbox_memory_.get()), kInboxBytes}},
      connecting_(std::make_shared<ThreadPool>(threads_, "towline-join", 8, Duration::zero())),
      fencing_(std::make_shared<ThreadPool>(threads_, "towline-fence", 2, Duration::zero())) {
  for (std::shared_ptr<Nic>& nic : nics.usable) {
    const Outcome problem = attempt([&] {
      // With the right to write, the kernel pins the very pages that this process goes on changing.
      const Registration lent = nic->register_memory(board_->addresses(), {.lend = true, .fill = true}, {});
      const Registration filled = nic->register_memory(inbox_.addresses, {.fill = true}, {});
      registrations_.insert(registrations_.end(), {lent, filled});
      add_key(ports_.board.bytes, 0, lent.remote_key);
      add_key(inbox_.bytes, 0, filled.local_key);
      ports_.ports.push_back(nic->port());
      places_.push_back(Place::of_device(nic->location()));
      nics_.push_back(std::move(nic));
    });
    if (problem) nics.problems.emplace_back(problem->what());
  }
  for (const std::string& problem : nics.problems) problems_ += cat(problems_.empty() ? "" : ". ", problem);
  if (nics_.empty()) fail(Code::kUnavailable, Reason::kDevice, problems_);
}

Fabric::~Fabric() {
  connecting_->stop();
  fencing_->stop();
}

std::shared_ptr<MemoryKeys> Fabric::register_memory(Range addresses, int device, bool lend) const {
  const Fd dma_buf =
      device != kHost ? cuda::driver().share_with_nic(device, addresses, whole_pages(addresses)) : Fd();
  auto keys = std::make_shared<MemoryKeys>(Export::Kind::kVerbs, addresses, device);
  const Outcome problem = attempt([&] { add_keys(*keys, {lend, true}, dma_buf); });
  // Memory that is mapped read-only can still be a source.
  if (problem && (!lend || attempt([&] { add_keys(*keys, {lend, false}, dma_buf); }))) throw Error(*problem);
  return keys;
}

// Changes nothing if it throws.
void Fabric::add_keys(MemoryKeys& keys, Rights rights, const Fd& dma_buf) const {
  std::vector<Registration> made(nics_.size());
  Outcome problem;
  for (std::size_t at = 0; at < nics_.size(); ++at) {
    if (const Outcome own = attempt([&] { made[at] = register_with(*nics_[at], keys, rights, dma_buf); }))
      problem = own;
  }
  if (problem && std::ranges::none_of(made, [](const Registration& one) { return one.owner != nullptr; }))
    throw Error(*problem);

  // Only now are a host's pages sure to exist.
  const Place place = keys.device != kHost
                          ? Place::of_device("/sys/bus/pci/devices/" + cuda::driver().bus_id(keys.device))
                          : Place::of_host_memory(keys.addresses.offset);
  const unsigned fastest = std::ranges::max(nics_, {}, &Nic::gigabits)->gigabits();
  for (std::size_t at = 0; at < nics_.size(); ++at) {
    const bool is_slow = nics_[at]->gigabits() != 0 && 2 * nics_[at]->gigabits() < fastest;
    const std::uint8_t far =
        made[at].owner ? distance(places_[at], place) + (is_slow ? kLastResort : 0) : kNoKey;
    add_key(keys.local_bytes, far, made[at].local_key);
    if (rights.lend) add_key(keys.bytes, far, made[at].remote_key);
  }
  keys.is_writable = rights.fill;
  keys.registrations = std::move(made);
  if (problem) keys.problem = problem->what();
}

std::shared_ptr<QueuePair> Fabric::create_pair(std::size_t nic, Nic::Role role) const {
  const bool has_room = ++*pairs_ <= kMostPairs;
  std::shared_ptr<void> counted(nullptr, [pairs = pairs_](void* /*null*/) { --*pairs; });
  if (!has_room) {
    fail(Code::kUnavailable, Reason::kLimit, "the node has ", kMostPairs, " queue pairs, which is the limit",
         hint("use fewer NICs with device_name"));
  }
  return {nics_.at(nic)->create_pair(role).release(), [counted](const QueuePair* pair) mutable {
            delete pair;
            counted.reset();
          }};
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

}  // namespace towline::verbs
