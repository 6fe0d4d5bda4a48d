#include "node/runtime.h"

#include <array>

#include "base/machine.h"
#include "base/options.h"

namespace towline {
namespace {

// For threads that have been told to stop. One that needs longer is stuck in the kernel or in DNS.
constexpr Duration kJoinTimeout = std::chrono::seconds(1);

std::shared_ptr<SharedMemory> create_pool(const Options& options) {
  // The kernel would map any size, and kill the process when it is filled.
  if (const std::uint64_t usable = usable_memory(); options.pool > usable) {
    fail(Code::kUnavailable, "pool is ", format_size(options.pool), ", but this process may use only ",
         format_size(usable), " more; lower pool (TOWLINE_POOL)");
  }
  return SharedMemory::create("towline-pool", Allocator::rounded(options.pool));
}

Error cancelled() { return {Code::kCancelled, "cancelled by the caller"}; }

}  // namespace

class Runtime::Turn {
 public:
  explicit Turn(Runtime& runtime) : runtime_(runtime), lock_(runtime.mutex_) {
    runtime_.now_ = Clock::now();
    runtime_.engine_.set_time(runtime_.now_);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  // Memory is let go before a status is reported, so that a caller who sees the status also sees the room.
  ~Turn() {  // NOLINT(bugprone-exception-escape): only a failed small allocation can throw here.
    runtime_.settle();
    Aftermath aftermath = std::exchange(runtime_.aftermath_, {});
    lock_.unlock();
    aftermath.forgotten.clear();
    aftermath.released.clear();
    for (Completion& done : aftermath.completions)
      done.operation->finish(std::move(done.outcome), std::move(done.item));
  }

 private:
  Runtime& runtime_;
  std::unique_lock<std::mutex> lock_;
};

char* nowhere() {
  alignas(256) static std::array<char, 1> byte{};
  return byte.data();
}

std::shared_ptr<Runtime> Runtime::start(const Options& options) {
  auto runtime = std::make_shared<Runtime>(resolved(options));
  runtime->network_ = std::make_unique<Network>(
      runtime->options_, runtime->pool_, runtime->engine_, *runtime->poller_, runtime->threads_,
      [weak = std::weak_ptr(runtime)](const std::function<void()>& event) {
        enter(weak, [&](Runtime& self) {
          if (self.network_) event();
        });
      });
  runtime->address_ = runtime->network_->address();
  if (options.prefault) runtime->pool_->prefault();
  runtime->threads_.spawn("towline-control",
                          [runtime, poller = runtime->poller_] { runtime->control(*poller); });
  return runtime;
}

Runtime::Runtime(const Options& options)
    : options_(options),
      copiers_(std::make_shared<Copiers>(threads_, options.threads)),
      pool_(create_pool(options)),
      engine_(options),
      registrations_(pool_->addresses()) {
  counters_.bytes_received = {{"shm", 0}, {"tcp", 0}};
}

// Entries that outlast `close` are unfenced: a thread may yet touch their memory, so it is never released.
Runtime::~Runtime() {
  if (!entries_.empty()) std::ignore = std::make_unique<decltype(entries_)>(std::move(entries_)).release();
}

Runtime::Reservation Runtime::reserve(protocol::Admission::Request request) {
  const Verb verb = request.use == protocol::Use::kOffer ? Verb::kPut : Verb::kEmpty;
  protocol::OpId id = 0;
  Op reserving = begin({verb, request.tag.key},
                       [&](protocol::OpId op) { engine_.reserve(id = op, std::move(request)); });
  return {id, std::move(reserving)};
}

Op Runtime::put(protocol::Offers::Offer offer, std::vector<Tensor> tensors, Source source,
                protocol::OpId draft) {
  if (draft == 0) {
    offer.lent = registrations_.in_pool(*source.layout);
  } else {
    offer.copied_bytes = Allocator::rounded(source.manifest.placed_bytes());
  }
  return begin(
      {.verb = Verb::kPut, .key = offer.tag.key, .tensors = std::move(tensors), .memory = std::move(source)},
      [&](protocol::OpId op) { engine_.put(op, std::move(offer), draft); });
}

Op Runtime::get(protocol::Pulls::Request request, std::vector<Tensor> out, Manifest out_manifest) {
  auto layout = std::make_shared<Layout>(Layout::of(out));
  return begin({.verb = Verb::kGet,
                .key = request.tag.key,
                .address = request.address,
                .tensors = std::move(out),
                .memory = {std::move(out_manifest), std::move(layout)},
                .into_pool = request.into_pool},
               [&](protocol::OpId op) { engine_.get(op, std::move(request)); });
}

void Runtime::cancel(protocol::OpId op) {
  const Turn turn(*this);
  engine_.cancel(op, cancelled());
}

std::size_t Runtime::cancel(const protocol::Filter& filter) {
  std::size_t count = 0;
  std::vector<std::shared_ptr<Operation>> ending;
  {
    const Turn turn(*this);
    for (const protocol::OpId op : engine_.find(filter)) {
      const auto entry = entries_.find(op);
      if (entry == entries_.end()) {
        ++count;  // A put that is still copying, and will not be offered.
      } else if (entry->second.verb == Verb::kEmpty) {
        continue;
      } else {
        ending.push_back(entry->second.operation);
      }
      engine_.cancel(op, cancelled());
    }
  }
  for (const auto& operation : ending) count += operation->cancel() ? 1 : 0;
  return count;
}

void Runtime::register_memory(const std::vector<Tensor>& tensors) {
  const Turn turn(*this);
  engine_.check_open();
  registrations_.add(tensors);
}

void Runtime::unregister_memory(const std::vector<Tensor>& tensors) {
  const Turn turn(*this);
  if (network_) aftermath_.released = registrations_.remove(tensors);
}

Stats Runtime::stats() {
  const Turn turn(*this);
  Stats stats = counters_;
  engine_.report(stats);
  if (network_) network_->report(stats);
  stats.registered_bytes = registrations_.bytes();
  return stats;
}

void Runtime::check_open() {
  const Turn turn(*this);
  engine_.check_open();
}

void Runtime::close(Duration timeout) {
  const std::lock_guard one_at_a_time(closing_);
  const auto step = [this](void (protocol::Engine::*event)(), Duration patience) {
    {
      const Turn turn(*this);
      (engine_.*event)();
    }
    std::unique_lock lock(mutex_);
    idle_.wait_for(lock, patience, [this] { return engine_.is_idle(); });
  };
  step(&protocol::Engine::drain, timeout);
  step(&protocol::Engine::abort, protocol::kFenceTimeout + kJoinTimeout);
  {
    const Turn turn(*this);
    if (!network_) return;
    engine_.abort();  // Sessions may have opened meanwhile.
    settle();
    network_.reset();
    aftermath_.released = registrations_.clear();
    aftermath_.released.push_back(std::move(pool_));
    std::exchange(poller_, nullptr)->wake();
  }
  copiers_->stop();
  threads_.join(Clock::now() + kJoinTimeout);
}

bool Runtime::poll() {
  const auto poller = weak_poller_.lock();
  const auto ready = poller ? poller->peek() : std::vector<std::uint64_t>();
  if (ready.empty()) return false;
  const Turn turn(*this);
  for (const std::uint64_t id : ready) {
    if (network_) network_->on_ready(id, now_);
  }
  return true;
}

void Runtime::enter(const std::weak_ptr<Runtime>& runtime, const std::function<void(Runtime&)>& event) {
  const auto alive = runtime.lock();
  if (!alive || alive->is_inherited()) return;
  const Turn turn(*alive);
  event(*alive);
}

void Runtime::control(const Poller& poller) {
  for (Time deadline = Clock::now();;) {
    const auto ready = poller.wait(deadline);
    const Turn turn(*this);
    if (!network_) return;
    control_wakes_at_ = Time::min();
    for (const std::uint64_t id : ready) network_->on_ready(id, now_);
    network_->tick(now_);
    engine_.tick();
    settle();
    deadline = control_wakes_at_ = next_deadline();
  }
}

void Runtime::settle() {
  while (auto action = engine_.next_action()) std::visit([this](auto& which) { perform(which); }, *action);
  if (!network_) return;
  network_->flush();
  if (engine_.is_idle()) idle_.notify_all();
  if (const Time deadline = next_deadline(); deadline < control_wakes_at_) {
    control_wakes_at_ = deadline;
    poller_->wake();
  }
}

Time Runtime::next_deadline() const { return std::min(engine_.next_deadline(), network_->next_deadline()); }

Op Runtime::begin(Entry entry, const std::function<void(protocol::OpId)>& announce) {
  const Turn turn(*this);
  const protocol::OpId op = next_op_++;
  if (const Outcome problem = attempt([&] { announce(op); })) throw blame(entry, *problem);
  if (entry.memory.layout) registrations_.acquire(*entry.memory.layout);
  entry.operation = std::make_shared<Operation>(weak_from_this(), op);
  return Operation::handle(entries_.emplace(op, std::move(entry)).first->second.operation);
}

// Counts the error, and says which call it ends.
Error Runtime::blame(const Entry& entry, const Error& error) {
  ++counters_.errors[std::string(name(error.code()))];
  if (entry.verb == Verb::kEmpty) return make_error(error.code(), "empty: ", error.what());
  if (entry.verb == Verb::kPut) return make_error(error.code(), "put ", quote(entry.key), ": ", error.what());
  return make_error(error.code(), "get ", quote(entry.key), " from ", entry.address, ": ", error.what());
}

std::shared_ptr<void> Runtime::own(Range slot) {
  return {pool_->data() + slot.offset, [weak = weak_from_this(), pool = pool_, slot](void* /*data*/) {
            enter(weak, [slot](Runtime& self) { self.engine_.free_slot(slot); });
          }};
}

}  // namespace towline
