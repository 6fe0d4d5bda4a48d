// What NICs and GPUs add to the turns: memory that is anchored first, and actions that wait for a stream.
#include "node/runtime.h"
#include "node/turn.h"

namespace towline {

cuda::Backlog Runtime::backlog_of(const std::vector<Tensor>& tensors) {
  const auto on_gpu =
      std::ranges::find_if(tensors, [](const Tensor& tensor) { return tensor.device != kHost; });
  if (on_gpu != tensors.end()) anchoring_->notice(on_gpu->device);
  return cuda::Backlog::of(tensors);
}

void Runtime::anchor_pool() {
  cuda::Driver* cuda = cuda::started_driver();
  if (cuda != nullptr) anchoring_->notice(cuda->device_in_use().value_or(kHost));
  if (options_.pool == 0) return;
  Anchor anchor = anchoring_->anchor(pool_->addresses(), pool_->device());
  anchor.memory = pool_;
  anchors_.add(std::move(anchor));
}

void Runtime::register_memory(const std::vector<Tensor>& tensors) {
  std::vector<Anchor> made;
  for (const auto& region : registrations_.regions_of(tensors)) {
    made.push_back(anchoring_->anchor(region.addresses, region.device));
  }
  const Turn turn(*this);
  engine_.check_open();
  registrations_.add(tensors);
  for (Anchor& anchor : made) anchors_.add(std::move(anchor));
}

void Runtime::unregister_memory(const std::vector<Tensor>& tensors) {
  const Turn turn(*this);
  if (!network_) return;
  Registrations::Owners owners = registrations_.remove(tensors);
  for (const auto& region : registrations_.regions_of(tensors)) retire(anchors_.remove(region.addresses));
  std::ranges::move(owners, std::back_inserter(aftermath_.released));
}

void Runtime::retire(std::shared_ptr<const Anchor> anchor) {
  if (anchor && !anchor->exported.handle.empty()) network_->retire(anchor->id);
  aftermath_.released.push_back(std::move(anchor));
}

void Runtime::wait_for_backlog(protocol::OpId op, Entry& entry) {
  if (entry.backlog.empty()) return;
  const Outcome problem = attempt([&] {
    entry.wait =
        std::move(entry.backlog).when_finished([weak = weak_from_this(), op](const Outcome& outcome) {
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
