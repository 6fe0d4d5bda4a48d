#include "transport/verbs/gpudirect.h"

#include <algorithm>
#include <random>

#include "base/backoff.h"
#include "base/crypto.h"
#include "base/threads.h"
#include "memory/copy.h"
#include "memory/cuda/own_memory.h"
#include "memory/scratch.h"

namespace towline::verbs {
namespace {

constexpr std::uint64_t kProofBytes = 64 * kKiB;
constexpr Duration kProofReadTimeout = std::chrono::seconds(5);
constexpr Duration kProofGpuTimeout = std::chrono::seconds(30);

std::string random_pattern() {
  std::string pattern(kProofBytes, '\0');
  std::ranges::generate(pattern,
                        std::independent_bits_engine<std::mt19937_64, 7, std::uint16_t>(random_id()));
  return pattern;
}

[[noreturn]] void fail_in_transit(std::string_view what) {
  fail(Code::kUnavailable, what,
       hint("turn off ACS on the PCI switches, or put the IOMMU in passthrough mode"));
}

/// Two pairs of one NIC that are connected to each other, and memory for them. The pairs go first.
class Loopback {
 public:
  Loopback(const Nic& nic, int device, cuda::Allocation memory)
      : nic_(nic.with_own_queue()),
        gpu_(std::move(memory)),
        gpu_keys_(GpuMemory(gpu_.addresses, device).register_with(*nic_, {true, true})),
        host_keys_(nic_->register_memory({host_address(), kProofBytes}, {true, true}, {})),
        reader_(nic_->create_pair(Nic::Role::kReader)),
        source_(nic_->create_pair(Nic::Role::kSource)) {
    source_->connect(reader_->end());
    reader_->connect(source_->end());
  }

  std::span<char> host() const { return {host_.get(), kProofBytes}; }
  Range gpu() const { return {gpu_.addresses.offset, kProofBytes}; }

  void read_into_gpu() {
    read({gpu().offset, host_address(), kProofBytes, gpu_keys_.local_key, host_keys_.remote_key});
  }
  void read_from_gpu() {
    read({host_address(), gpu().offset, kProofBytes, host_keys_.local_key, gpu_keys_.remote_key});
  }

 private:
  std::uint64_t host_address() const { return reinterpret_cast<std::uint64_t>(host_.get()); }

  void read(const Read& read) {
    reader_->post({&read, 1}, 0);
    const Time deadline = Clock::now() + kProofReadTimeout;
    for (Backoff backoff; Clock::now() < deadline; backoff.pause()) {
      for (const Completion& completion : nic_->poll()) {
        if (completion.failure) fail_in_transit(completion.failure->what());
        return;
      }
    }
    fail(Code::kUnavailable, "a READ has not ended in ", format_duration(kProofReadTimeout));
  }

  const std::unique_ptr<Nic> nic_;
  const std::shared_ptr<char> host_ = scratch(kHost, kProofBytes);
  const cuda::Allocation gpu_;
  const Registration gpu_keys_;
  const Registration host_keys_;
  const std::unique_ptr<QueuePair> reader_;
  const std::unique_ptr<QueuePair> source_;
};

void try_both_ways(Loopback& loop, int device) {
  const Layout on_gpu = Layout::of_run(loop.gpu(), device);
  const Until until(Clock::now() + kProofGpuTimeout);
  const std::string inward = random_pattern();
  std::ranges::copy(inward, loop.host().begin());
  loop.read_into_gpu();
  cuda::driver().flush_nic_writes(device);
  std::string found(kProofBytes, '\0');
  gather(on_gpu, {0, kProofBytes}, found.data(), until);
  if (found != inward) fail_in_transit("what it wrote to the GPU did not arrive");

  const std::string outward = random_pattern();
  scatter(outward.data(), on_gpu, {0, kProofBytes}, until);
  loop.read_from_gpu();
  if (!std::ranges::equal(loop.host(), outward)) fail_in_transit("it read wrong bytes from the GPU");
}

}  // namespace

GpuMemory::GpuMemory(Range addresses, int device) : addresses_(addresses) {
  why_no_dma_buf_ =
      attempt([&] { dma_buf_ = cuda::driver().share_with_nic(device, addresses, pages_around(addresses)); });
}

Registration GpuMemory::register_with(Nic& nic, Rights rights) const {
  Registration made;
  const Outcome first =
      dma_buf_ ? attempt([&] { made = nic.register_memory(pages_around(addresses_), rights, dma_buf_); })
               : why_no_dma_buf_;
  const Outcome second = first ? attempt([&] { made = nic.register_memory(addresses_, rights, {}); }) : first;
  if (!second) return made;
  fail(
      Code::kUnavailable, "by dma-buf, ", *first, "; and by nvidia-peermem, ", *second,
      hint(
          "GPUDirect needs one of the two (the first takes NVIDIA's open kernel modules and Linux 5.12), and "
          "room in the GPU's BAR1, which nvidia-smi -q -d MEMORY shows"));
}

// Giving the memory back may wait for the whole GPU.
void prove_gpudirect(const Nic& nic, int device) {
  cuda::Allocation memory = cuda::allocate_own(device, kProofBytes);
  const Outcome problem = attempt([&] {
    Loopback loop(nic, device, memory);
    try_both_ways(loop, device);
  });
  release_in_background(std::move(memory.owner));
  if (problem)
    fail(Code::kUnavailable, nic.port().name, " has failed a trial of GPUDirect with cuda:", device, ": ",
         *problem);
}

}  // namespace towline::verbs
