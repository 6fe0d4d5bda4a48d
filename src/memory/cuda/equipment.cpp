#include "memory/cuda/equipment.h"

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
class Rack {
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

class Equipping final : public Event {
 public:
  explicit Equipping(int device) {
    const auto done = std::make_shared<std::promise<Outcome>>();
    outcome_ = done->get_future();
    Threads().spawn("towline-equip",
                    [device, done] { done->set_value(attempt([device] { equip(device); })); });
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

struct Equipment {
  std::mutex making;
  std::atomic<bool> is_complete = false;
  Rack<Mover> movers;
  Rack<char> bounces;
  std::mutex starting;
  std::weak_ptr<Event> under_way;
};

Equipment& equipment_of(int device) {
  driver();  // Refuses a forked child, where any of these locks may be held.
  static auto* const all =
      new std::pair<std::mutex, std::map<int, Equipment>>;  // Threads may outlive statics.
  const std::lock_guard lock(all->first);
  return all->second[device];
}

Equipment& equipped(int device) {
  Equipment& equipment = equipment_of(device);
  if (equipment.is_complete) return equipment;
  const std::lock_guard lock(equipment.making);
  equipment.movers.fill([device] { return driver().mover(device); });
  equipment.bounces.fill([device] { return borrow_pinned(device, kBounceBytes); });
  equipment.is_complete = true;
  return equipment;
}

}  // namespace

void equip(int device) { equipped(device); }

std::shared_ptr<Event> start_equipping(int device) {
  Equipment& equipment = equipment_of(device);
  if (equipment.is_complete) return nullptr;
  const std::lock_guard lock(equipment.starting);
  std::shared_ptr<Event> event = equipment.under_way.lock();
  if (!event) equipment.under_way = event = std::make_shared<Equipping>(device);
  return event;
}

std::shared_ptr<Mover> borrow_mover(int device) { return equipped(device).movers.borrow(); }
std::shared_ptr<char> borrow_bounce(int device) { return equipped(device).bounces.borrow(); }

}  // namespace towline::cuda
