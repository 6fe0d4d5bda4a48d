#include "memory/cuda/ordering.h"

#include <algorithm>
#include <mutex>

#include "base/sentry.h"

namespace towline {
namespace {

void add_once(std::vector<Stream>& streams, Stream stream) {
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

// The deleter of a stream-aware owner.
class Users {
 public:
  explicit Users(std::function<void()> give_back) : give_back_(std::move(give_back)) {}
  Users(Users&& other) noexcept : give_back_(std::move(other.give_back_)) {}

  void add(Stream stream) {
    const std::lock_guard lock(mutex_);
    add_once(streams_, stream);
  }

  void add_to(std::vector<Stream>& streams) {
    const std::lock_guard lock(mutex_);
    for (const Stream stream : streams_) add_once(streams, stream);
  }

  // The sentry records the events, as this thread may be one that must not wait for the driver. Work that has
  // failed has ended too. If no thread can be had, the memory is never given back.
  void operator()(void* /*data*/) {
    const std::function<void()> give_back = std::move(give_back_);
    if (streams_.empty() || generation_ != fork_generation()) return give_back();
    attempt([&] {
      sentry::watch([streams = streams_, give_back, backlog = std::optional<cuda::Backlog>()]() mutable {
        bool finished = false;
        const Outcome problem = attempt([&] {
          if (!backlog) backlog.emplace(streams);
          finished = backlog->has_finished();
        });
        // A stream that is capturing takes no event until the capture ends.
        if (problem ? problem->code() == Code::kInvalidArgument : !finished) return false;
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
  if (user.handle > Stream::kPerThread) return users->add({user.handle});
  cuda::Driver* driver = cuda::started_driver();
  const int fallback =
      device != kHost || driver == nullptr ? device : driver->device_in_use().value_or(kHost);
  user = {Stream::kLegacy, user.device != kHost ? user.device : fallback};
  if (user.device != kHost) users->add(user);
}

namespace cuda {

Backlog::Backlog(const std::vector<Stream>& streams) {
  for (const Stream stream : streams) {
    if (driver().is_capturing(stream)) {
      fail(Code::kInvalidArgument,
           "a tensor's stream is capturing a CUDA graph, and a transfer cannot be "
           "part of one");
    }
    if (auto event = driver().record(stream)) events_.push_back(std::move(event));
  }
}

Backlog Backlog::of(const std::vector<Tensor>& tensors) {
  std::vector<Stream> streams;
  for (const Tensor& tensor : tensors) {
    if (tensor.device != kHost && tensor.stream) add_once(streams, {*tensor.stream, tensor.device});
    if (auto* users = std::get_deleter<Users>(tensor.owner)) users->add_to(streams);
  }
  return Backlog(streams);
}

bool Backlog::has_finished() {
  while (!events_.empty() && events_.back()->has_fired()) events_.pop_back();
  return events_.empty();
}

std::shared_ptr<void> Backlog::when_finished(std::function<void(const Outcome&)> then) && {
  auto interest = std::make_shared<char>();
  sentry::watch(
      [backlog = std::move(*this), then = std::move(then), weak = std::weak_ptr(interest)]() mutable {
        if (weak.expired()) return true;
        bool finished = false;
        const Outcome problem = attempt([&] { finished = backlog.has_finished(); });
        if (finished || problem) then(problem);
        return finished || problem;
      });
  return interest;
}

std::shared_ptr<void> stream_aware_owner(void* data, std::function<void()> give_back) {
  return {data, Users(std::move(give_back))};
}

}  // namespace cuda
}  // namespace towline
