#include "node/runtime.h"

#include <future>

#include "base/machine.h"
#include "base/options.h"
#include "memory/cuda/backing.h"
#include "memory/cuda/buffers.h"
#include "memory/cuda/ordering.h"
#include "node/inspection.h"
#include "node/spans.h"
#include "protocol/direct_reads.h"
#include "towline/node.h"

namespace towline {
namespace {

// For threads that have been told to stop. One that needs longer is stuck in the kernel or in DNS.
constexpr Duration kJoinTimeout = std::chrono::seconds(1);
// Between the turns of a long sweep, so that other threads get the lock.
constexpr Duration kSweepPause = std::chrono::microseconds(200);

}  // namespace

std::shared_ptr<Runtime> Runtime::open(const Options& options) {
  raise_descriptor_limit();
  auto runtime = std::make_shared<Runtime>(resolved(options));
  runtime->open_network();
  const std::shared_ptr<Pool> pool = runtime->engine().state().items.pool();
  runtime->keep_regions(pool);
  cuda::Driver* cuda = cuda::started_driver();
  if (const std::optional<int> device = cuda != nullptr ? cuda->device_in_use() : std::nullopt)
    runtime->registrar_->pin_pool(*device);
  runtime->awaits_first_use_ = !options.prefault.has_value() && pool->device() == kHost;
  if (options.prefault == true) pool->prefault([] { return true; });
  if (!runtime->awaits_first_use_) runtime->export_pool(pool);
  runtime->threads_.spawn("towline-control",
                          [runtime, progress = runtime->progress_] { runtime->control(*progress); });
  return runtime;
}

void Runtime::open_network() {
  const auto take_turn = [this, weak = weak_from_this()](const std::function<void()>& event) {
    enter(weak, [&](Executor& /*this one*/) {
      if (network_) event();
    });
  };
  const auto report = [this, weak = weak_from_this()] {
    const auto alive = weak.lock();
    if (!alive) throw protocol::node_is_closed();
    return fit_for_peers(stats(), options_);
  };
  network_ = std::make_unique<Network>(
      options_, engine().state().items.pool(), engine().regions(), engine(), *progress_, threads_,
      thread_pool_, take_turn, [this](LogLevel level, const std::string& line) { log_later(level, line); },
      report, [this] { on_new_fabric(); });
  set_backend(network_.get());
  end_epoch();
  address_ = network_->address();
}

void Runtime::keep_regions(const std::shared_ptr<Pool>& pool) {
  registrar_ = std::make_shared<Registrar>(options_, pool, network_->fallbacks());
  registrar_->set_fabric(network_->fabric(), network_->why_no_rdma());
  const auto renew = [this, weak = weak_from_this()](MemoryRegion& region) {
    bool is_open = false;
    enter(weak, [&](Executor& /*this one*/) {
      is_open = network_ != nullptr;
      if (!is_open) return;
      engine().regions().renew(region);
      network_->retirements().announce(engine().state().now);
    });
    return is_open;
  };
  region_keeper_ = std::make_unique<RegionKeeper>(engine().regions(), registrar_, thread_pool_, renew);
}

void Runtime::export_pool(const std::shared_ptr<Pool>& pool) {
  registrar_->allow_pinning();
  if (options_.pool > 0)
    add_regions({{pool->addresses(), false, pool->device(), MemoryRegion::Kind::kPool, pool}});
  pool->awaits_export = false;
}

// The huge pages come first, as pinning and NICs hold on to whichever pages they find. Until then, both
// stage.
void Runtime::take_pool_in_background() {
  const auto take = [this, alive = shared_from_this(), pool = engine().state().items.pool(),
                     fallbacks = network_->fallbacks()] {
    const auto is_open = [this] { return !weak_progress_.expired(); };
    const Outcome problem = attempt([&] {
      pool->prefault(is_open);
      if (is_open()) export_pool(pool);
    });
    if (!problem || !is_open() || problem->reason() == Reason::kNodeClosed) return;
    pool->awaits_export = false;
    attempt([&] {
      const std::string warning =
          cat("The pool cannot take all its memory. Transfers through it are slower, and the kernel may "
              "kill this process if it fills up: ",
              problem->what());
      if (options_.log) options_.log(LogLevel::kWarning, warning);
      if (registrar_->has_nics()) fallbacks->explain(Fallback::kRdmaStaged, warning);
    });
  };
  threads_.spawn("towline-pool", take);
  awaits_first_use_ = false;
}

void Runtime::on_new_fabric() {
  registrar_->set_fabric(network_->fabric(), network_->why_no_rdma());
  region_keeper_->check_all();
}

Runtime& Runtime::usable() {
  if (is_inherited()) {
    fail(Code::kUnavailable, "the node belongs to the parent of this forked process",
         hint("make a new Node here"));
  }
  return *this;
}

std::size_t Runtime::cancel(const protocol::Filter& filter) {
  std::size_t count = 0;
  std::vector<std::shared_ptr<Completion>> ending;
  {
    const LockedScope turn(*this);
    const std::vector<protocol::OpId> ops = engine().state().ops.find(filter);
    for (const protocol::OpId op : ops) ending.push_back(engine().state().ops.find(op)->completion);
    count = engine().cancel(filter, ops, protocol::by_the_caller());
  }
  await_sweeps();
  for (const auto& completion : ending) count += completion && completion->cancel() ? 1 : 0;
  return count;
}

std::size_t Runtime::clear_cache() {
  const std::size_t count = with_state([this](protocol::State& /*state*/) { return engine().clear_cache(); });
  await_sweeps();
  return count;
}

void Runtime::await_sweeps() {
  const auto done = std::make_shared<std::promise<void>>();
  with_state([&](protocol::State& state) { state.later([done] { done->set_value(); }); });
  // This may be the control thread, in a callback.
  for (const auto future = done->get_future();
       future.wait_for(5 * kSweepPause) != std::future_status::ready;) {
    const LockedScope turn(*this);
  }
}

std::vector<std::string> Runtime::ranks() {
  const LockedScope turn(*this);
  engine().check_open();
  return network_->ranks();
}

void Runtime::set_ranks(std::vector<std::string> ranks) {
  const LockedScope turn(*this);
  engine().check_open();
  network_->set_ranks(std::move(ranks));
}

Stats Runtime::stats() {
  Stats stats;
  HeldMemory held;
  with_state([&](protocol::State& state) {
    stats.uptime = Seconds(state.now - started_).count();
    metrics().report(stats);
    engine().report(stats);
    if (network_) network_->report(stats);
    held = state.regions.held();
    for (const protocol::Item& item : state.items.all(protocol::Item::Kind::kTensors)) {
      if (item.user != 0) held.layouts.push_back(item.layout);
    }
  });
  stats.registered_bytes = std::move(held).bytes();
  stats.version = version();
  stats.address = address_;
  stats.address_setting = options_.address_setting;
  registrar_->report(stats);
  return stats;
}

void Runtime::register_memory(const std::vector<Tensor>& tensors) {
  add_regions(registrar_->regions_of(tensors));
}

void Runtime::unregister_memory(const std::vector<Tensor>& tensors) {
  std::vector<Range> ranges;
  for (const MemoryRegion& region : registrar_->regions_of(tensors)) ranges.push_back(region.addresses);
  std::vector<std::future<void>> unmapped;
  with_state([&](protocol::State& state) {
    if (!network_) return;
    for (MemoryRegion& region : state.regions.remove_registered(ranges)) on_removed(std::move(region));
    for (const Range range : ranges) {
      const auto done = std::make_shared<std::promise<void>>();
      if (await_unmapping(range, [done] { done->set_value(); })) unmapped.push_back(done->get_future());
    }
  });
  // This may be the control thread, in a callback.
  const Time deadline = Clock::now() + Retirements::kPatience;
  for (const std::future<void>& one : unmapped) one.wait_until(deadline);
}

void Runtime::expose(const std::vector<Region>& regions) {
  std::vector<MemoryRegion> made;
  made.reserve(regions.size());
  for (const Region& region : regions) made.push_back({region.range, region.writable, region.device});
  add_regions(std::move(made));
}

void Runtime::add_regions(std::vector<MemoryRegion> regions) {
  for (MemoryRegion& region : regions) registrar_->export_region(region);
  const LockedScope turn(*this);
  engine().check_open();
  for (MemoryRegion& region : regions) {
    if (region.nics != registrar_->nics()) region_keeper_->check_all();
    engine().regions().add(std::move(region));
  }
}

Op Runtime::withdraw_region(Range region) {
  const LockedScope turn(*this);
  // A closed node has stopped everything, unless it was left with a stuck thread that no timer would report.
  if (!network_ && !engine().state().items.all(protocol::Item::Kind::kExposed).empty()) engine().check_open();
  return withdraw(region.offset, region.length);
}

// The kernel's copy may wait for the peer, so it goes to a buffer, and needs neither the lock nor a fence.
bool Runtime::read_directly(const std::string& address, const Pieces& pieces, std::uint64_t incarnation) {
  namespace direct = protocol::direct_reads;
  const std::size_t count = pieces.lengths.size();
  if (count == 0 || count > direct::kMostPieces || pieces.here.size() != count ||
      pieces.there.size() != count)
    return false;
  std::array<iovec, direct::kMostPieces + 1> there;
  std::uint64_t total = 0;
  for (std::size_t at = 0; at < count; total += pieces.lengths[at++]) {
    if (pieces.lengths[at] == 0 || pieces.lengths[at] > direct::kMostBytes - total) return false;
    there.at(at) = {reinterpret_cast<void*>(pieces.there[at]), pieces.lengths[at]};
  }
  const SpanSink sink = options_.trace ? options_.trace() : nullptr;
  const Time began = Clock::now();
  std::unique_lock lock(mutex_);
  const protocol::Session* session = direct::session_for(engine().state(), address, pieces);
  if (session == nullptr || (incarnation != 0 && incarnation != session->incarnation)) return false;
  const auto [id, epoch] = std::pair(session->id, session->region_epoch);
  const LocalPeer::RegionReader reader = network_->region_reader(id);
  lock.unlock();
  std::array<char, direct::kMostBytes> buffer;
  if (!reader.read(std::span(there).first(count + 1), {buffer.data(), total}, epoch)) return false;
  lock.lock();
  bool has_landed = false;
  attempt([&] { has_landed = direct::land(engine().state(), id, pieces, buffer.data()); });
  if (!has_landed) return false;
  const Duration took = Clock::now() - began;
  metrics().count_direct_read(total, took);
  lock.unlock();
  if (sink) attempt([&] { sink(span_of_direct_read(address, total, took)); });
  return true;
}

void Runtime::end_epoch() {
  if (network_) network_->set_region_epoch(++engine().state().region_epoch);
}

void Runtime::on_removed(MemoryRegion region) {
  if (region.kind == MemoryRegion::Kind::kExposed) end_epoch();
  if (region.device != kHost) {
    // A reservation is mapped as a whole, and other regions may still need it.
    const Range reserved = region.buffers ? region.buffers->front().reservation : Range();
    if (!engine().regions().has_one_that_starts_in(reserved)) cuda::let_go_of(region.addresses);
    if (network_) network_->retirements().announce(engine().state().now);
  }
  release_later(std::make_shared<MemoryRegion>(std::move(region)));
}

bool Runtime::await_unmapping(Range addresses, const std::function<void()>& then) {
  return network_ && network_->retirements().await(addresses, then);
}

Executor::StreamWait Runtime::stream_wait_of(const Call& call, bool is_limited) {
  if (!call.stream && (!call.memory || call.memory->tensors.empty())) return nullptr;
  if (!call.stream) registrar_->notice(call.memory->layout.device());
  // What is offered is what lies in today's pages.
  const bool lends = !call.stages && call.op->sends();
  if (lends && !TOWLINE_WITHOUT(noting_offered_buffers)) cuda::check_backing(call.memory->layout);
  auto dependency =
      call.stream ? cuda::StreamDependency({*call.stream}) : cuda::StreamDependency::of(call.memory->tensors);
  if (dependency.empty()) return nullptr;
  if (is_limited) dependency.limit(call.op->timeout);
  return [dependency = std::move(dependency)](std::function<void(const Outcome&)> then) mutable {
    return std::move(dependency).when_finished(std::move(then));
  };
}

void Runtime::close(Duration timeout, const Interrupt& interrupt) {
  const auto is_idle_by = [this](Time deadline) {
    std::unique_lock lock(mutex_);
    return idle_.wait_until(lock, deadline, [this] { return engine().is_idle() || !network_; });
  };
  // This wait holds no lock, as the exit or a signal handler may close with less patience.
  with_state([this](protocol::State& /*state*/) {
    end_epoch();
    engine().drain();
  });
  for (const Time deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    if (is_idle_by(interrupt ? std::min(deadline, Clock::now() + kInterruptPeriod) : deadline)) break;
    if (interrupt && interrupt()) break;
  }
  const std::lock_guard one_at_a_time(closing_);
  with_state([this](protocol::State& /*state*/) { engine().abort(); });
  is_idle_by(Clock::now() + protocol::kFenceTimeout + kJoinTimeout);
  std::shared_ptr<Pool> pool;
  {
    const LockedScope turn(*this);
    if (!network_) return;
    engine().abort();  // Sessions may have opened meanwhile.
    settle();
    for (const MemoryRegion& region : engine().regions().outlines(true)) cuda::let_go_of(region.addresses);
    release_later(std::make_shared<std::vector<MemoryRegion>>(engine().regions().clear()));
    release_later(network_->fabric());
    set_backend(nullptr);
    network_.reset();
    idle_.notify_all();
    protocol::State& state = engine().state();
    if (state.ops.size() + state.leases.all.size() == 0) pool = state.items.take_pool();
    std::exchange(progress_, nullptr)->poller().wake();
  }
  thread_pool_->stop();
  threads_.join(Clock::now() + kJoinTimeout);
  // So that the next node finds the GPU's memory free.
  if (pool.use_count() == 1) pool->release();
}

void Runtime::attend(Duration patience, const std::atomic<bool>& one, const std::atomic<bool>& other) {
  const auto progress = weak_progress_.lock();
  if (!progress) return;
  if (!has_pushed_all_) {
    const LockedScope turn(*this);  // What this caller waits for may follow from a Release.
    if (network_) network_->push();
  }
  progress->attend(
      patience, [&] { return one || other; },
      [this](const ProgressPoller::Ready& ready) {
        const LockedScope turn(*this);
        for (const std::uint64_t id : ready) {
          if (network_) attempt([&] { network_->on_ready(id, engine().state().now); });
        }
      });
}

// Whatever fails here for want of memory has failed its session or its operation, or is tried again.
void Runtime::control(ProgressPoller& progress) {
  for (Time deadline = Clock::now();;) {
    ProgressPoller::Ready ready;
    attempt([&] { ready = progress.await(deadline); });
    const LockedScope turn(*this);
    if (!network_) return;
    control_wakes_at_ = Time::min();
    const Time now = engine().state().now;
    attempt([&] {
      network_->push();
      for (const std::uint64_t id : ready) network_->on_ready(id, now);
    });
    attempt([&] {
      network_->tick(now);
      engine().tick();
      settle();
    });
    attempt([&] { region_keeper_->tick(now); });
    deadline = control_wakes_at_ = next_deadline();
  }
}

void Runtime::on_settled() {
  if (!network_) return;
  has_pushed_all_.store(network_->has_pushed_all(), std::memory_order_relaxed);
  if (engine().state().is_closing && engine().is_idle()) idle_.notify_all();
  if (const Time deadline = next_deadline(); deadline < control_wakes_at_) {
    control_wakes_at_ = deadline;
    progress_->poller().wake();
  }
  if (awaits_first_use_ && engine().state().items.has_used_pool()) take_pool_in_background();
}

Time Runtime::next_deadline() {
  if (engine().state().budget == 0) return Clock::now() + kSweepPause;
  return std::min({engine().next_deadline(), network_->next_deadline(), region_keeper_->next_deadline()});
}

}  // namespace towline
