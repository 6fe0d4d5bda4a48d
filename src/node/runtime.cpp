#include "node/runtime.h"

#include <array>

#include "base/machine.h"
#include "base/options.h"
#include "node/inspection.h"
#include "node/turn.h"

namespace towline {
namespace {

// For threads that have been told to stop. One that needs longer is stuck in the kernel or in DNS.
constexpr Duration kJoinTimeout = std::chrono::seconds(1);

}  // namespace

char* nowhere() {
  alignas(256) static std::array<char, 1> byte{};
  return byte.data();
}

std::shared_ptr<Runtime> Runtime::start(const Options& options) {
  raise_descriptor_limit();
  auto runtime = std::make_shared<Runtime>(resolved(options));
  runtime->network_ = std::make_unique<Network>(
      runtime->options_, runtime->pool_, runtime->engine_.regions(), runtime->engine_, *runtime->vigil_,
      runtime->threads_, *runtime->copiers_,
      [weak = std::weak_ptr(runtime)](const std::function<void()>& event) {
        enter(weak, [&](Runtime& self) {
          if (self.network_) event();
        });
      },
      [&self = *runtime](LogLevel level, const std::string& line) {
        if (self.options_.log) self.aftermath_.logs.emplace_back(level, printable(line, 2000));
      },
      [weak = std::weak_ptr(runtime)] {
        const auto alive = weak.lock();
        if (!alive) fail(Code::kUnavailable, "the node is closed");
        return fit_for_peers(alive->stats(), alive->options_);
      });
  runtime->address_ = runtime->network_->address();
  if (options.prefault) runtime->pool_->prefault();
  runtime->registrar_ = std::make_unique<Registrar>(
      runtime->options_, runtime->pool_, runtime->network_->fabric(), runtime->network_->why_no_rdma());
  runtime->register_pool();
  runtime->threads_.spawn("towline-control",
                          [runtime, vigil = runtime->vigil_] { runtime->control(*vigil); });
  return runtime;
}

Runtime::Runtime(const Options& options)
    : options_(options),
      copiers_(std::make_shared<Copiers>(threads_, options.threads)),
      pool_(std::make_shared<Pool>(options)),
      engine_(options) {
  counters_.bytes_received = {{"shm", 0}, {"tcp", 0}, {"rdma", 0}, {"cuda_ipc", 0}};
  counters_.bytes_sent = {{"shm", 0}, {"tcp", 0}, {"rdma", 0}};
}

// Entries that outlast `close` are unfenced: a thread may yet touch their memory, so it is never released.
Runtime::~Runtime() {
  if (!entries_.empty()) std::ignore = std::make_unique<decltype(entries_)>(std::move(entries_)).release();
}

Runtime& Runtime::usable() {
  if (is_inherited()) {
    fail(Code::kUnavailable, "the node belongs to the parent of this forked process; make a new Node here");
  }
  return *this;
}

void Runtime::close(Duration timeout, const Interrupt& interrupt) {
  const auto report = [this](void (protocol::Engine::*event)()) {
    const Turn turn(*this);
    (engine_.*event)();
  };
  const auto is_idle_by = [this](Time deadline) {
    std::unique_lock lock(mutex_);
    return idle_.wait_until(lock, deadline, [this] { return engine_.is_idle() || !network_; });
  };
  // This wait holds no lock, as the exit or a signal handler may close with less patience.
  report(&protocol::Engine::drain);
  for (const Time deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    if (is_idle_by(interrupt ? std::min(deadline, Clock::now() + kInterruptPeriod) : deadline)) break;
    if (interrupt && interrupt()) break;
  }
  const std::lock_guard one_at_a_time(closing_);
  report(&protocol::Engine::abort);
  is_idle_by(Clock::now() + protocol::kFenceTimeout + kJoinTimeout);
  std::shared_ptr<Pool> pool;
  {
    const Turn turn(*this);
    if (!network_) return;
    engine_.abort();  // Sessions may have opened meanwhile.
    settle();
    aftermath_.released = {std::make_shared<std::vector<MemoryRegion>>(engine_.regions().clear()),
                           network_->fabric()};
    network_.reset();
    idle_.notify_all();
    pool = std::move(pool_);
    std::exchange(vigil_, nullptr)->poller().wake();
  }
  copiers_->stop();
  threads_.join(Clock::now() + kJoinTimeout);
  // So that the next node finds the GPU's memory free.
  if (pool.use_count() == 1) pool->release();
}

void Runtime::attend(Duration patience, const std::function<bool()>& is_done) {
  const auto vigil = weak_vigil_.lock();
  if (!vigil) return;
  if (!has_pushed_all_) {
    const Turn turn(*this);  // What this caller waits for may follow from a Release.
    if (network_) network_->push();
  }
  vigil->attend(patience, is_done, [this](const Vigil::Ready& ready) {
    const Turn turn(*this);
    for (const std::uint64_t id : ready) {
      if (network_) network_->on_ready(id, now_);
    }
  });
}

void Runtime::enter(const std::weak_ptr<Runtime>& runtime, const std::function<void(Runtime&)>& event) {
  const auto alive = runtime.lock();
  if (!alive || alive->is_inherited()) return;
  const Turn turn(*alive);
  event(*alive);
}

void Runtime::control(Vigil& vigil) {
  for (Time deadline = Clock::now();;) {
    const auto ready = vigil.await(deadline);
    const Turn turn(*this);
    if (!network_) return;
    control_wakes_at_ = Time::min();
    network_->push();
    for (const std::uint64_t id : ready) network_->on_ready(id, now_);
    network_->tick(now_);
    engine_.tick();
    settle();
    deadline = control_wakes_at_ = next_deadline();
  }
}

void Runtime::settle() {
  bool has_answered = false;
  while (auto action = engine_.next_action()) {
    // A peer that waits need not wait for the bookkeeping too.
    if (network_ && std::holds_alternative<protocol::Finish>(*action) && !std::exchange(has_answered, true))
      network_->flush();
    std::visit([this](auto& which) { perform(which); }, *action);
  }
  if (!network_) return;
  network_->flush();
  has_pushed_all_.store(network_->has_pushed_all(), std::memory_order_relaxed);
  if (engine_.is_closing() && engine_.is_idle()) idle_.notify_all();
  if (const Time deadline = next_deadline(); deadline < control_wakes_at_) {
    control_wakes_at_ = deadline;
    vigil_->poller().wake();
  }
}

Time Runtime::next_deadline() const { return std::min(engine_.next_deadline(), network_->next_deadline()); }

}  // namespace towline
