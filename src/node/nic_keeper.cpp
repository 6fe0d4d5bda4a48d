#include "node/nic_keeper.h"

#include "base/options.h"
#include "base/safeguard.h"
#include "base/threads.h"

namespace towline {
namespace {

// The events of a port come in a burst, and a device takes seconds to reset.
constexpr Duration kLeastNicPause = std::chrono::milliseconds(500);
constexpr Duration kMostNicPause = std::chrono::seconds(30);

}  // namespace

NicKeeper::NicKeeper(NetworkContext& context, const LeaseBoard& board, const Poller& poller, std::uint64_t id,
                     Log log, std::function<void()> on_new_fabric)
    : context_(context),
      board_(board),
      poller_(poller),
      id_(id),
      log_(std::move(log)),
      warn_of_trouble_(net::seldom(std::bind_front(log_, LogLevel::kWarning))),
      on_new_fabric_(std::move(on_new_fabric)) {
  const Options& options = context.options;
  if (!allows_rdma(options)) {
    context.why_no_rdma = cat("transport is ", name(options.transport));
    return;
  }
  Opened opened = open(options, board);
  if (opened.problem && options.transport == Transport::kRdma)
    fail(Code::kUnavailable, Reason::kNoTransport, "transport is rdma, but ", *opened.problem);
  context.fabric = opened.fabric;
  if (context.fabric) context.fabric->fallbacks = context.fallbacks;
  if (opened.problem) context.why_no_rdma = printable(opened.problem->what(), 4096);
  watch(opened.events);
  // Under auto, only a choice of NICs shows that RDMA was expected.
  const std::string missing = opened.problem ? context.why_no_rdma : context.fabric->problems();
  if (!missing.empty() && (!options.device_name.empty() || options.gid_index) && options.log)
    options.log(LogLevel::kWarning,
                cat(opened.problem ? "RDMA is off: " : "RDMA goes without some NICs: ", missing));
}

NicKeeper::~NicKeeper() {
  if (events_) poller_.forget(events_->fd());
}

NicKeeper::Opened NicKeeper::open(const Options& options, const LeaseBoard& board) {
  Opened opened;
  opened.problem = attempt([&] {
    verbs::Nics nics = verbs::open_nics(options);
    opened.events = nics.events;
    auto made = std::make_shared<verbs::Fabric>(std::move(nics), board, options);
    // After it has been replaced, its last user is a worker, which must not wait for a device to close.
    verbs::Fabric* fabric = made.get();
    opened.fabric = {fabric, [made = std::move(made)](verbs::Fabric* /*same*/) mutable {
                       if (made->is_replaced) release_in_background(std::move(made));
                       made.reset();
                     }};
  });
  return opened;
}

// Leaves the old ones in `events`.
void NicKeeper::watch(std::shared_ptr<verbs::NicEvents>& events) {
  if (!events) return;
  poller_.watch(events->fd(), id_);
  if (events_) poller_.forget(events_->fd());
  std::swap(events_, events);
}

// A port of the fabric that comes back needs nothing from here, as its rails keep trying.
void NicKeeper::on_ready(Time now) {
  using Kind = verbs::NicEvent::Kind;
  for (const verbs::NicEvent& event : events_ ? events_->take() : std::vector<verbs::NicEvent>()) {
    const bool is_in_use = context_.fabric && context_.fabric->has(event.nic);
    if (event.kind != Kind::kPortUp && is_in_use) warn_of_trouble_(cat(event.nic, " reports: ", event.text));
    if (event.kind == Kind::kDeviceLost && is_in_use) lost_.insert(event.nic);
    const bool may_gain = event.kind == Kind::kDeviceLost || (event.kind == Kind::kPortUp && !is_in_use);
    if (!may_gain || TOWLINE_WITHOUT(taking_back_a_nic)) continue;
    pause_ = kLeastNicPause;
    open_at_ = std::min(open_at_, now + pause_);
  }
}

void NicKeeper::tick(Time now) {
  if (now < next_deadline()) return;
  open_at_ = now + kMostNicPause;  // Should no thread be had.
  context_.resources->pool->run(ThreadPool::kThisNode,
                                [this, options = context_.options, board = board_, enter = context_.enter] {
                                  Opened opened = open(options, board);
                                  attempt([&] { enter([&] { on_opened(opened); }); });
                                });
  open_at_ = kNever;
  is_opening_ = true;
}

// What is not taken, or is replaced, stays in `opened`, and so is released without the lock.
void NicKeeper::on_opened(Opened& opened) {
  is_opening_ = false;
  std::string gained;
  for (const wire::Port& port : opened.fabric ? opened.fabric->ports().ports : std::vector<wire::Port>()) {
    if (lost_.erase(port.name) > 0 || !context_.fabric || !context_.fabric->has(port.name))
      add_to_list(gained, port.name);
  }
  if (!lost_.empty()) {
    pause_ = std::min(2 * pause_, kMostNicPause);
    open_at_ = std::min(open_at_, Clock::now() + pause_);
  }
  if (!gained.empty() || lost_.empty()) watch(opened.events);
  if (gained.empty()) return;
  if (context_.fabric) context_.fabric->is_replaced = true;
  opened.fabric->fallbacks = context_.fallbacks;
  std::swap(context_.fabric, opened.fabric);
  context_.why_no_rdma.clear();
  on_new_fabric_();
  log_(LogLevel::kWarning, cat(context_.address, " has taken ", gained,
                               " into use, and registers its memory again. Sessions on TCP stay there"));
}

}  // namespace towline
