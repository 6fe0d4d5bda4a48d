#include "transport/verbs/fabric.h"

#include <algorithm>

#include "base/options.h"
#include "base/safeguard.h"
#include "memory/copy.h"
#include "memory/cuda/own_memory.h"
#include "memory/scratch.h"
#include "transport/verbs/gpudirect.h"

namespace towline::verbs {
namespace {

constexpr std::uint64_t kInboxBytes =
    Fabric::kMostPairs * QueuePair::kChains * sizeof(std::uint64_t) + Fabric::kProbeBytes;
constexpr Duration kFirstProofPause = std::chrono::seconds(2);
constexpr Duration kRingPause = std::chrono::seconds(10);

// The seven tries of a packet, and time to spare.
Duration silence_for(unsigned ack_timeout) {
  return std::chrono::nanoseconds(7 * (std::int64_t{4096} << ack_timeout)) + std::chrono::seconds(4);
}

void run_all(const std::vector<std::function<void()>>& works, bool side_by_side) {
  Threads threads;
  for (const std::function<void()>& work : works) {
    if (!side_by_side || &work == &works.back() || attempt([&] { threads.spawn("towline-keys", work); }))
      work();
  }
  threads.join(kNever);
}

}  // namespace

Fabric::Fabric(Nics nics, const LeaseBoard& board, const Options& options, std::size_t many_pairs)
    : log_(options.log),
      many_pairs_(many_pairs),
      gpu_nics_(options.gpu_nics),
      longest_silence_(silence_for(options.ack_timeout)),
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
      places_.push_back({nic->port().name, Place::of_device(nic->location())});
      nics_.push_back(std::move(nic));
    });
    if (problem) nics.problems.emplace_back(problem->what());
  }
  for (const std::string& problem : nics.problems) add_to_list(problems_, problem, ". ");
  name_fabric(ports_.board.bytes, id_);
  name_fabric(inbox_.bytes, id_);
  if (nics_.empty()) fail(Code::kUnavailable, Reason::kDevice, problems_);
  const unsigned fastest = std::ranges::max(nics_, {}, &Nic::gigabits)->gigabits();
  for (std::size_t at = 0; at < nics_.size(); ++at)
    places_[at].is_slow = nics_[at]->gigabits() != 0 && 2 * nics_[at]->gigabits() < fastest;
}

Fabric::~Fabric() {
  connecting_->stop();
  fencing_->stop();
}

std::shared_ptr<MemoryKeys> Fabric::register_memory(Range addresses, int device, bool lend) const {
  const NicChoice choice = device != kHost
                               ? choose_for_gpu(device)
                               : nics_for_host(places_, Place::of_host_memory(addresses.offset), false);
  return register_with(choice, addresses, device, lend);
}

std::shared_ptr<MemoryKeys> Fabric::register_with(const NicChoice& choice, Range addresses, int device,
                                                  bool lend) const {
  if (choice.chosen.empty()) throw Error(choice.problem.value());
  auto keys = std::make_shared<MemoryKeys>(Export::Kind::kVerbs, addresses, device);
  const Outcome problem = attempt([&] { add_keys(*keys, choice, {lend, true}); });
  // Memory that is mapped read-only can still be a source.
  if (problem && (!lend || attempt([&] { add_keys(*keys, choice, {lend, false}); }))) throw Error(*problem);
  return keys;
}

// Changes nothing if it throws.
void Fabric::add_keys(MemoryKeys& keys, const NicChoice& choice, Rights rights) const {
  const auto on_gpu =
      keys.device != kHost ? std::make_unique<GpuMemory>(keys.addresses, keys.device) : nullptr;
  std::vector<Registration> made(nics_.size());
  std::vector<Outcome> problems(nics_.size());
  std::vector<std::function<void()>> works;
  works.reserve(choice.chosen.size());
  for (const NicChoice::Chosen one : choice.chosen) {
    works.emplace_back([&, at = one.nic] {
      problems[at] = attempt([&] {
        made[at] = on_gpu ? on_gpu->register_with(*nics_[at], rights)
                          : nics_[at]->register_memory(keys.addresses, rights, {});
      });
    });
  }
  constexpr std::uint64_t kWorthAThread = 16 * kMiB;
  run_all(works, keys.addresses.length >= kWorthAThread);

  Outcome problem = choice.problem;
  NicDistances distances;
  distances.fill(kNoKey);
  for (const NicChoice::Chosen one : choice.chosen) {
    problems[one.nic] ? void(problem = problems[one.nic]) : void(distances.at(one.nic) = one.distance);
  }
  if (std::ranges::min(distances) == kNoKey) throw Error(problem.value());
  for (std::size_t at = 0; at < nics_.size(); ++at) {
    add_key(keys.local_bytes, distances.at(at), made[at].local_key);
    if (rights.lend) add_key(keys.bytes, distances.at(at), made[at].remote_key);
  }
  name_fabric(keys.local_bytes, id_);
  if (rights.lend) name_fabric(keys.bytes, id_);
  keys.is_writable = rights.fill;
  keys.registrations = std::move(made);
  if (problem) keys.problem = problem->what();
}

NicChoice Fabric::choose_for_gpu(int device) const {
  const std::string bus_id = cuda::driver().bus_id(device);
  Gpu gpu{name_of_device(device), Place::of_device("/sys/bus/pci/devices/" + bus_id), gpus_before(bus_id)};
  for (const std::string& entry : gpu_nics_) {
    const GpuNic named = parse_gpu_nic(entry);
    if (named.gpu == bus_id || named.gpu == cat(device)) gpu.named.push_back(named.nic);
  }
  const std::lock_guard lock(proving_);
  return nics_for_gpu(places_, gpu, [&](std::size_t nic) { return prove(device, nic); });
}

// Most machines that fail will never pass, and each try disturbs the GPU a little.
Outcome Fabric::prove(int device, std::size_t nic) const {
  Setback& proof = proofs_[{device, nic}];
  if (Clock::now() < proof.retry_at || TOWLINE_WITHOUT(proving_gpudirect)) return proof.problem;
  proof.problem = attempt([&] { prove_gpudirect(*nics_[nic], device); });
  if (!proof.problem && proof.failures > 0) ++mended_proofs_;
  proof.retry_at =
      proof.problem ? Clock::now() + kFirstProofPause * (1 << std::min(proof.failures++, 16U)) : kNever;
  return proof.problem;
}

std::uint64_t Fabric::prove_again() const {
  if (const std::unique_lock lock(proving_, std::try_to_lock); lock && !TOWLINE_WITHOUT(proving_again)) {
    for (const auto& [pair, proof] : proofs_) prove(pair.first, pair.second);
  }
  return mended_proofs_;
}

// A failure is remembered, or each chunk would try again.
StagingRing::Memory Fabric::make_ring(std::uint64_t bytes, int device, bool on_host, bool lend) const {
  const int place = on_host ? kHost : device;
  std::unique_lock lock(mutex_);
  const Setback before = ring_setbacks_[place];
  lock.unlock();
  StagingRing::Memory ring;
  Outcome problem = before.problem;
  if (Clock::now() >= before.retry_at || TOWLINE_WITHOUT(remembering_a_refused_ring)) {
    problem = attempt([&] {
      if (place == kHost) return void(ring = make_host_ring(bytes, device, lend));
      const NicChoice choice = choose_for_gpu(device);
      if (choice.chosen.empty()) throw Error(choice.problem.value());
      const cuda::Allocation memory = cuda::allocate_own(device, bytes);
      const std::string zeros(lend ? bytes : 0, '\0');
      if (lend) scatter(zeros.data(), Layout::of_run(memory.addresses, device), {0, bytes});
      ring = {memory.owner, register_with(choice, memory.addresses, device, lend)};
    });
    if (!problem) return ring;
    lock.lock();
    ring_setbacks_[place] = {problem, Clock::now() + kRingPause};
    lock.unlock();
    if (place != kHost && !has_told_of_gpudirect.exchange(true))
      warn(Fallback::kRdmaStaged,
           cat("GPU memory goes to the NICs through the host, which is slower: ", problem->what()));
  }
  if (place == kHost) throw Error(problem.value());
  return make_ring(bytes, device, true, lend);
}

// Every rail must reach it, as it is the last resort. It is pinned if its bytes are a GPU's.
StagingRing::Memory Fabric::make_host_ring(std::uint64_t bytes, int device, bool lend) const {
  const std::shared_ptr<char> memory = scratch(device, bytes);
  std::fill_n(memory.get(), bytes, '\0');
  const Range addresses{reinterpret_cast<std::uint64_t>(memory.get()), bytes};
  const NicChoice choice = nics_for_host(places_, Place::of_host_memory(addresses.offset), true);
  return {memory, register_with(choice, addresses, kHost, lend)};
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

bool Fabric::has(const std::string& nic) const {
  return std::ranges::count(places_, nic, &NicPlace::name) > 0;
}

void Fabric::warn(Fallback fallback, const std::string& message) const {
  fallbacks->explain(fallback, message);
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
