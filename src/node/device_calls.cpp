// What NICs and GPUs add to the turns: memory that is registered first, and actions that wait for a stream.
#include "node/runtime.h"
#include "node/turn.h"

namespace towline {

cuda::StreamDependency Runtime::dependency_of(const std::vector<Tensor>& tensors) {
  const auto on_gpu =
      std::ranges::find_if(tensors, [](const Tensor& tensor) { return tensor.device != kHost; });
  if (on_gpu != tensors.end()) registrar_->notice(on_gpu->device);
  return cuda::StreamDependency::of(tensors);
}

void Runtime::register_pool() {
  cuda::Driver* cuda = cuda::started_driver();
  if (cuda != nullptr) registrar_->notice(cuda->device_in_use().value_or(kHost));
  if (options_.pool == 0) return;
  const MemoryRegion pool{pool_->addresses(), false, pool_->device(), MemoryRegion::Kind::kPool, pool_};
  engine_.regions().add(std::move(registrar_->prepare({pool}).front()));
}

void Runtime::register_memory(const std::vector<Tensor>& tensors) {
  std::vector<MemoryRegion> regions = registrar_->prepare(registrar_->regions_of(tensors));
  const Turn turn(*this);
  engine_.check_open();
  for (MemoryRegion& region : regions) engine_.regions().add(std::move(region));
}

void Runtime::unregister_memory(const std::vector<Tensor>& tensors) {
  std::vector<Range> ranges;
  for (const MemoryRegion& region : registrar_->regions_of(tensors)) ranges.push_back(region.addresses);
  const Turn turn(*this);
  if (!network_) return;
  for (MemoryRegion& region : engine_.regions().remove_registered(ranges)) retire(std::move(region));
}

void Runtime::retire(MemoryRegion region) {
  for (const auto& one : region.exports) {
    if (one->kind == Export::Kind::kCudaIpc) network_->retire(one->id);
  }
  aftermath_.released.push_back(std::make_shared<MemoryRegion>(std::move(region)));
}

void Runtime::wait_for_streams(protocol::OpId op, Entry& entry) {
  if (entry.dependency.empty()) return;
  const Outcome problem = attempt([&] {
    entry.wait =
        std::move(entry.dependency).when_finished([weak = weak_from_this(), op](const Outcome& outcome) {
          enter(weak, [&](Runtime& self) { self.resume(op, outcome); });
        });
  });
  if (!problem) return;
  entry.wait = std::make_shared<char>();
  engine_.cancel(op, *problem);
}

// After a failure the entry goes on waiting, so that nothing touches its memory before it ends.
void Runtime::resume(protocol::OpId op, const Outcome& outcome) {
  const auto found = entries_.find(op);
  if (found == entries_.end()) return;
  if (outcome) {
    engine_.cancel(op, *outcome);
    return;
  }
  found->second.wait.reset();
  for (const auto& action : std::exchange(found->second.held, {})) action();
}

}  // namespace towline
