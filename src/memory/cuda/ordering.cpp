#include "memory/cuda/ordering.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/event_poller.h"
#include "memory/cuda/resources.h"

namespace towline {
namespace {

void add_once(std::vector<Stream>& streams, Stream stream) {
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

// Any other trouble, such as a stream that is capturing, may pass, and says nothing of the work.
bool has_ended(const std::vector<Stream>& streams, std::optional<cuda::StreamDependency>& dependency) {
  try {
    if (!dependency) dependency.emplace(streams);
    return dependency->has_finished();
  } catch (const cuda::Broken&) {
    return true;
  } catch (const std::exception&) {
    dependency.reset();
    return false;
  }
}

// The deleter of a stream-aware owner.
class Users {
 public:
  Users() = default;
  Users(Users&& /*empty*/) noexcept {}

  void set_give_back(std::function<void()> give_back) { give_back_ = std::move(give_back); }

  void add(Stream stream) {
    const std::lock_guard lock(mutex_);
    add_once(streams_, stream);
  }

  void add_to(std::vector<Stream>& streams) {
    const std::lock_guard lock(mutex_);
    for (const Stream stream : streams_) add_once(streams, stream);
  }

  // The event poller records the events, as this thread may be one that must not wait for the driver. If no
  // thread can be had, the memory is never given back.
  void operator()(void* /*data*/) {
    const std::function<void()> give_back = std::move(give_back_);
    if (!give_back) return;
    if (streams_.empty() || generation_ != fork_generation()) return give_back();
    attempt([&] {
      event_poller::watch(
          [streams = streams_, give_back, dependency = std::optional<cuda::StreamDependency>()]() mutable {
            if (!has_ended(streams, dependency)) return false;
            give_back();
            return true;
          });
    });
  }

 private:
  const unsigned generation_ = fork_generation();
  std::function<void()> give_back_;
  std::mutex mutex_;
  std::vector<Stream> streams_;
};

}  // namespace

// The event comes from another thread, which has a default stream and a current GPU of its own. The legacy
// stream waits for every thread's default stream.
void Tensor::record_stream(Stream user) const {
  auto* users = std::get_deleter<Users>(owner);
  if (users == nullptr) return;
  if (user.handle > Stream::kPerThread) {
    cuda::driver().streams().is_capturing(user);  // Refuses now a stream that could never take an event.
    return users->add({user.handle});
  }
  cuda::Driver* driver = cuda::started_driver();
  const int fallback =
      device != kHost || driver == nullptr ? device : driver->device_in_use().value_or(kHost);
  user = {Stream::kLegacy, user.device != kHost ? user.device : fallback};
  if (user.device != kHost) users->add(user);
}

namespace cuda {

StreamDependency::StreamDependency(const std::vector<Stream>& streams) {
  for (const Stream stream : streams) {
    if (auto event = driver().streams().record(stream)) events_.push_back(std::move(event));
  }
}

StreamDependency StreamDependency::of(const std::vector<Tensor>& tensors) {
  std::vector<Stream> streams;
  std::set<int> devices;
  for (const Tensor& tensor : tensors) {
    const Stream own = tensor.stream.value_or(Stream{});
    const int device = own.device != kHost ? own.device : tensor.device;
    if (tensor.stream && device != kHost) add_once(streams, {own.handle, device});
    if (auto* users = std::get_deleter<Users>(tensor.owner)) users->add_to(streams);
    if (tensor.device != kHost) devices.insert(tensor.device);
  }
  StreamDependency dependency(streams);
  for (const int device : devices) {
    if (auto preparing = start_preparing(device)) dependency.events_.push_back(std::move(preparing));
  }
  return dependency;
}

bool StreamDependency::has_finished() {
  const bool is_late = deadline_ != kNever && Clock::now() >= deadline_;
  while (!events_.empty() && events_.back()->has_fired()) events_.pop_back();
  if (is_late && !events_.empty())
    fail(Code::kTimeout, "timed out: the work on the tensor's stream has not finished");
  return events_.empty();
}

std::shared_ptr<void> StreamDependency::when_finished(std::function<void(const Outcome&)> then) && {
  auto interest = std::make_shared<char>();
  event_poller::watch(
      [dependency = std::move(*this), then = std::move(then), weak = std::weak_ptr(interest)]() mutable {
        if (weak.expired()) return true;
        bool finished = false;
        const Outcome problem = attempt([&] { finished = dependency.has_finished(); });
        if (finished || problem) then(problem);
        return finished || problem;
      });
  return interest;
}

std::shared_ptr<void> stream_aware_owner(void* data, std::function<void()> give_back) {
  // If this throws, it calls the deleter, while the caller still counts the memory as its own.
  std::shared_ptr<void> owner(data, Users());
  std::get_deleter<Users>(owner)->set_give_back(std::move(give_back));
  return owner;
}

}  // namespace cuda
}  // namespace towline
