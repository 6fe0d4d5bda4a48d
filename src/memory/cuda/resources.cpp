#include "memory/cuda/resources.h"

#include <atomic>
#include <condition_variable>
#include <future>
#include <map>
#include <mutex>

#include "base/threads.h"
#include "memory/cuda/pinned.h"

namespace towline::cuda {
namespace {

// More could not fill the bus any better.
constexpr std::size_t kOfEach = 8;

template <class Thing>
class FreeList {
 public:
  template <class Make>
  void fill(const Make& make) {
    for (; made_ < kOfEach; ++made_) give_back(make());
  }

  std::shared_ptr<Thing> borrow() {
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [this] { return !idle_.empty(); });
    const std::shared_ptr<Thing> thing = std::move(idle_.back());
    idle_.pop_back();
    lock.unlock();
    return {thing.get(), [this, thing](Thing* /*same*/) { give_back(thing); }};
  }

 private:
  void give_back(std::shared_ptr<Thing> thing) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(thing));
    returned_.notify_one();
  }

  std::size_t made_ = 0;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::shared_ptr<Thing>> idle_;
};

class Preparation final : public Event {
 public:
  explicit Preparation(int device) {
    const auto done = std::make_shared<std::promise<Outcome>>();
    outcome_ = done->get_future();
    Threads().spawn("towline-cuda",
                    [device, done] { done->set_value(attempt([device] { prepare_device(device); })); });
  }

  bool has_fired() const override {
    const std::shared_future<Outcome> outcome = outcome_;
    if (outcome.wait_for(Duration::zero()) != std::future_status::ready) return false;
    if (const Outcome& problem = outcome.get()) throw Error(*problem);
    return true;
  }

 private:
  std::shared_future<Outcome> outcome_;
};

struct DeviceResources {
  std::mutex making;
  std::atomic<bool> is_complete = false;
  FreeList<CopyStream> streams;
  FreeList<char> bounces;
  std::mutex starting;
  std::weak_ptr<Event> under_way;
};

DeviceResources& resources_of(int device) {
  driver();  // Refuses a forked child, where any of these locks may be held.
  static auto* const all =
      new std::pair<std::mutex, std::map<int, DeviceResources>>;  // Threads may outlive statics.
  const std::lock_guard lock(all->first);
  return all->second[device];
}

DeviceResources& prepared(int device) {
  DeviceResources& resources = resources_of(device);
  if (resources.is_complete) return resources;
  const std::lock_guard lock(resources.making);
  resources.streams.fill([device] { return driver().copy_stream(device); });
  resources.bounces.fill([device] { return borrow_pinned(device, kBounceBytes); });
  resources.is_complete = true;
  return resources;
}

}  // namespace

void prepare_device(int device) { prepared(device); }

std::shared_ptr<Event> start_preparing(int device) {
  DeviceResources& resources = resources_of(device);
  if (resources.is_complete) return nullptr;
  const std::lock_guard lock(resources.starting);
  std::shared_ptr<Event> event = resources.under_way.lock();
  if (!event) resources.under_way = event = std::make_shared<Preparation>(device);
  return event;
}

std::shared_ptr<CopyStream> borrow_stream(int device) { return prepared(device).streams.borrow(); }
std::shared_ptr<char> borrow_bounce(int device) { return prepared(device).bounces.borrow(); }

}  // namespace towline::cuda
