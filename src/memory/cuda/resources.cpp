#include "memory/cuda/resources.h"

#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <semaphore>

#include "base/backoff.h"
#include "base/threads.h"
#include "memory/cuda/pinned.h"

namespace towline::cuda {
namespace {

// More could not fill the bus any better. It is also the number of hardware queues that CUDA has by default.
constexpr std::size_t kOfEach = 8;

template <class Thing>
class FreeList {
 public:
  template <class Make>
  void fill(const Make& make) {
    free_.reserve(kOfEach);
    for (; made_ < kOfEach; ++made_) give_back(make());
  }

  /// The one that came back last, of those that `suit`. Null if there is none.
  template <class Suits>
  std::shared_ptr<Thing> try_borrow(const Suits& suits) {
    std::unique_lock lock(mutex_);
    const auto found =
        std::find_if(free_.rbegin(), free_.rend(), [&](const auto& one) { return suits(*one); });
    if (found == free_.rend()) return nullptr;
    const std::shared_ptr<Thing> thing = std::move(*found);
    free_.erase(std::next(found).base());
    lock.unlock();
    return {thing.get(), [this, thing](Thing* /*same*/) { give_back(thing); }};
  }

 private:
  void give_back(std::shared_ptr<Thing> thing) {
    const std::lock_guard lock(mutex_);
    free_.push_back(std::move(thing));
  }

  std::size_t made_ = 0;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Thing>> free_;
};

class WorkAside final : public Event {
 public:
  explicit WorkAside(std::function<void()> work) {
    const auto done = std::make_shared<std::promise<Outcome>>();
    outcome_ = done->get_future();
    Threads().spawn("towline-cuda", [work = std::move(work), done] { done->set_value(attempt(work)); });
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

template <class Look>
auto await(const Until& until, const Look& look) {
  for (Backoff backoff;; backoff.pause()) {
    if (auto found = look()) return found;
    until.check();
  }
}

struct DeviceResources {
  std::mutex making;
  std::atomic<bool> is_complete = false;
  std::optional<Outcome> why_no_kernel;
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

DeviceResources& prepared(int device, const Until& until) {
  if (const auto preparing = start_preparing(device)) await(until, [&] { return preparing->has_fired(); });
  return resources_of(device);
}

}  // namespace

Outcome prepare_device(int device) {
  DeviceResources& resources = resources_of(device);
  const std::lock_guard lock(resources.making);
  if (!resources.why_no_kernel) resources.why_no_kernel = driver().load_kernel(device);
  resources.streams.fill([device] { return driver().copy_stream(device); });
  resources.bounces.fill([device] { return borrow_pinned(device, kBounceBytes); });
  resources.is_complete = true;
  return *resources.why_no_kernel;
}

std::shared_ptr<Event> start_preparing(int device) {
  DeviceResources& resources = resources_of(device);
  if (resources.is_complete) return nullptr;
  const std::lock_guard lock(resources.starting);
  std::shared_ptr<Event> event = resources.under_way.lock();
  if (!event) resources.under_way = event = std::make_shared<WorkAside>([device] { prepare_device(device); });
  return event;
}

void run_aside(std::function<void()> work, const Until& until) {
  // Work that is given up goes on, and may be stuck in the driver.
  static auto* const places = new std::counting_semaphore<kOfEach>(kOfEach);
  await(until, [] { return places->try_acquire(); });
  const std::shared_ptr<void> place(nullptr, [](void* /*null*/) { places->release(); });
  const WorkAside aside([place, work = std::move(work)] { work(); });
  await(until, [&] { return aside.has_fired(); });
}

bool has_kernel(int device, const Until& until) { return !prepared(device, until).why_no_kernel.value(); }

// A stream is not idle while a launch that was recalled still waits in it.
std::shared_ptr<CopyStream> try_borrow_stream(int device) {
  std::shared_ptr<CopyStream> stream;
  attempt([&] { stream = resources_of(device).streams.try_borrow(std::mem_fn(&CopyStream::is_idle)); });
  return stream;
}

std::shared_ptr<CopyStream> borrow_stream(int device, const Until& until) {
  FreeList<CopyStream>& streams = prepared(device, until).streams;
  return await(until, [&] { return streams.try_borrow(std::mem_fn(&CopyStream::is_idle)); });
}

std::shared_ptr<char> borrow_bounce(int device, const Until& until) {
  FreeList<char>& bounces = prepared(device, until).bounces;
  return await(until, [&] { return bounces.try_borrow([](char /*first*/) { return true; }); });
}

}  // namespace towline::cuda
