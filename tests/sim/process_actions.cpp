// What node/actions.cpp does, on simulated memory.
#include "process.h"

namespace towline::sim {
namespace {

std::uint64_t checksum_of(const Span& memory) {
  const Pages pages = memory.read();
  return 2 * std::reduce(pages.begin(), pages.end()) + 1;
}

}  // namespace

template <class Action>
bool Process::hold(Entry& entry, Action& action) {
  if (entry.waits) entry.held.emplace_back([this, kept = std::move(action)]() mutable { perform(kept); });
  return entry.waits;
}

void Process::perform(protocol::Reserved& action) {
  check_unused(action.slot);
  if (action.slot.is_scattered()) schedule_.saw("a slot had several extents");
  Entry& entry = entries_.at(action.op);
  entry.slot = slots_.emplace_back(std::make_shared<Room>(Room{action.slot}));
  if (entry.receives) return;
  entry.memory = pool_at(action.slot);
  entry.on_finish(std::nullopt, entry);
  entries_.erase(action.op);
}

void Process::perform(protocol::Lend& action) {
  const protocol::RemoteRequestId claim = action.claim;
  if (!engine_.is_lent(claim, action.item)) return;
  Entry& entry = entries_.at(action.item);
  if (entry.verb == "put") extend(entry, Duration::max());
  if (hold(entry, action)) return;
  require(sessions_.contains(claim.session), "promise 5: only an open session is lent anything");
  const Error unreadable(Code::kInvalidArgument, "the selection does not fit, or the GPU has failed");
  if (!entry.is_spared && schedule_.one_in(60)) return engine_.decline(claim, unreadable);

  const auto on_recalled = [this, claim] { soon([this, claim] { turn([&] { engine_.recalled(claim); }); }); };
  wire::Grant grant{claim.request, entry.manifest ? *entry.manifest : Manifest{},
                    schedule_.one_in(2) ? wire::Route::kLane : wire::Route::kMapped,
                    lend(entry, on_recalled)};
  if (entry.memory.size <= 1 && !schedule_.one_in(4)) grant.route = wire::Route::kInline;
  if (action.abilities.verify) grant.checksum = checksum_of(entry.memory);
  lent_.emplace(claim, &loans_.back());
  if (!entry.is_spared && schedule_.one_in(60)) {
    loans_.back().on_failure = [=, this] {
      soon([=, this] { turn([&] { engine_.decline(claim, unreadable); }); });
    };
  }
  send(claim.session, std::move(grant));
}

void Process::perform(protocol::Recall& action) {
  const auto loan = lent_.extract(action.claim);
  if (!loan || loan.mapped()->gate.close()) engine_.recalled(action.claim);
}

void Process::perform(protocol::StartPull& action) {
  if (!engine_.is_copying(action.op) || hold(entries_.at(action.op), action)) return;
  Entry& entry = entries_.at(action.op);
  if (entry.verb == "parcel") check_unused(entry.slot->slot, action.op);
  entry.metadata = action.grant.manifest.metadata;
  if (entry.receipt) entry.receipt->manifest = std::make_shared<Manifest>(action.grant.manifest);
  if (!find_destination(action.op, entry, action.grant.manifest)) return;
  start_copy(action.op, entry, sessions_.at(action.session), action.grant.route,
             loans_.at(std::stoul(action.grant.payload)));
}

void Process::perform(protocol::StopPull& action) {
  const Entry& entry = entries_.at(action.op);
  if (!entry.copy || entry.copy->stop()) engine_.pull_ended(action.op, Error(Code::kCancelled, "stopped"));
}

void Process::perform(protocol::Fill& action) {
  Entry entry{.verb = "parcel", .memory = pool_at(action.slot), .manifest = action.manifest};
  entry.memory.size = action.manifest->payload_bytes() / kPage;
  entry.slot = std::make_shared<Room>(Room{action.slot});
  if (action.returned != 0) {
    std::tie(entry.memory, entry.slot) =
        std::tie(entries_.at(action.returned).memory, entries_.at(action.returned).slot);
  }
  entries_.emplace(action.op, std::move(entry));
}

void Process::perform(protocol::Hand& action) {
  Entry& entry = entries_.at(action.op);
  if (!entry.slot) entry.slot = slots_.emplace_back(std::make_shared<Room>(Room{action.slot, action.parcel}));
  entry.handed = pool_at(action.slot);
  entry.handed.size = action.manifest->payload_bytes() / kPage;
  entry.metadata = action.metadata;
  entry.receipt->manifest = action.manifest;
  extend(entry, entry.allowed == 0s ? Duration::max() : protocol::kFenceTimeout);
  if (!hold(entry, action)) hand(action.op, entry);
}

void Process::perform(protocol::HandAgain& action) {
  Entry& entry = entries_.at(action.op);
  if (!entry.handed.buffer) {
    const Entry& returned = entries_.at(action.returned);
    std::tie(entry.slot, entry.handed, entry.metadata, entry.receipt) =
        std::tie(returned.slot, returned.memory, returned.metadata, returned.receipt);
    schedule_.saw(cat("a ", entry.verb, " had an item that was given back"));
  }
  extend(entry, entry.allowed == 0s ? Duration::max() : protocol::kFenceTimeout);
  if (!hold(entry, action)) hand(action.op, entry);
}

void Process::hand(OpId op, Entry& entry) {
  if (!find_destination(op, entry, *entry.receipt->manifest)) return;
  if (entry.into_pool) {
    entry.memory = entry.handed;
    return engine_.pull_ended(op, std::nullopt);
  }
  start_copy(op, entry, nullptr, wire::Route::kMapped, loans_.emplace_back(entry.handed, nullptr, nullptr));
}

void Process::give_back(const Entry& entry, Span memory) {
  const OpId op = engine_.new_id();
  auto manifest = std::make_shared<Manifest>(Manifest{entry.receipt->manifest->tensors, entry.metadata});
  entry.receipt->manifest = std::move(manifest);
  const bool is_in_pool = memory.buffer == pool_.buffer;
  entries_.emplace(op, Entry{.verb = "returned",
                             .memory = std::move(memory),
                             .slot = is_in_pool ? entry.slot : nullptr,
                             .receipt = entry.receipt,
                             .metadata = entry.metadata});
  engine_.give_back({op, entry.receipt});
}

void Process::perform(protocol::Sum& action) {
  soon([this, op = action.op] {
    if (!engine_.is_copying(op)) return;
    schedule_.saw(cat("a repeat had a ", entries_.at(op).verb, " summed"));
    turn([&] { engine_.summed(op, std::nullopt, checksum_of(entries_.at(op).memory)); });
  });
}

void Process::perform(protocol::Label& action) {
  protocol::Receipt& receipt = *entries_.at(action.op).receipt;
  std::tie(receipt.tag.group, receipt.content) = std::tie(action.group, action.content);
}

void Process::perform(protocol::Warn& action) { schedule_.trace(host_.address(), " warns: ", action.line); }

void Process::perform(protocol::Open& action) {
  const Range extent = action.layout->extents().at(0);
  const auto region = std::ranges::find_if(
      exposures_, [&](const Exposure& one) { return one.is_exposed && one.range().contains(extent); });
  require(region != exposures_.end() && (region->is_writable || !action.is_write),
          "promise 6: a peer reaches only what is exposed to it");
  const Span memory{region->memory.buffer, (extent.offset - region->address) / kPage, extent.length / kPage};
  entries_.emplace(action.op, Entry{.verb = "open", .memory = memory, .needs_permit = action.is_write});
}

void Process::perform(protocol::SendWrite& action) {
  Entry& entry = entries_.at(action.write.request);
  if (entry.memory.size == 1 && !entry.waits) action.write.payload = lend(entry, nullptr);
  send(action.session, std::move(action.write));
}

void Process::perform(protocol::Results& action) { entries_.at(action.op).ranks = std::move(action.ranks); }

void Process::perform(protocol::Notify& action) { entries_.at(action.watch).on_event(action.event); }

void Process::perform(protocol::Finish& action) {
  Entry& entry = entries_.at(action.op);
  const Outcome& outcome = action.outcome;
  schedule_.trace(host_.address(), " ends ", entry.verb, ' ', action.op, ": ",
                  outcome ? outcome->what() : "done");
  schedule_.saw(std::string(entry.verb) + ": " + std::string(outcome ? name(outcome->code()) : "done"));
  require(!std::exchange(entry.has_finished, true), "an operation ends once");
  entry.is_unfenced = outcome && outcome->code() == Code::kUnfenced;
  require(!entry.is_unfenced || schedule_.now() < std::max(stalled_until_, thaws_at_) + 10ms,
          "promise 1: only a stuck thread leaves an operation unfenced");
  if (outcome) {
    const std::string_view cause = outcome->what();
    require(!cause.empty() && !cause.starts_with("out of resources") && outcome->code() != Code::kPending,
            "promise 3: an error has a type and a cause");
  }
  if (entry.copy && !entry.is_unfenced) entry.copy->mark_over();
  if (entry.write && !entry.is_unfenced) entry.write->has_ended = true;
  if (entry.on_finish && entry.verb != "lookup" && entry.receipt) {
    if (outcome && entry.handed.buffer) give_back(entry, entry.handed);
    if (!outcome && !entry.is_spared && schedule_.one_in(6)) {
      give_back(entry, entry.into_pool ? entry.memory : Span::of(entry.memory.read()));
    }
  }
  if (entry.on_finish) entry.on_finish(outcome, entry);
}

void Process::perform(protocol::Forget& action) {
  const Entry& entry = entries_.at(action.op);
  require(entry.has_finished, "an operation ends before it is forgotten");
  if (entry.copy) entry.copy->mark_over();
  for (Loan* loan : entry.loans) loan->is_over = true;
  entries_.erase(action.op);
}

void Process::extend(Entry& entry, Duration most) const {
  const Duration span = std::min(most, to_duration(host_.options.max_lease, ""));
  entry.extended_until = schedule_.now() + span + span / 1000;
}

std::string Process::lend(Entry& entry, std::function<void()> on_recalled) {
  require(!entry.memory.buffer->is_reused, "promise 2: a source that is free is lent no more");
  entry.loans.push_back(&loans_.emplace_back(entry.memory, entry.write, std::move(on_recalled)));
  return std::to_string(loans_.size() - 1);
}

bool Process::find_destination(OpId op, Entry& entry, const Manifest& manifest) {
  if (entry.into_pool) {
    entry.memory = pool_at(entry.slot ? entry.slot->slot : Slot{});
    entry.memory.size = manifest.payload_bytes() / kPage;
  }
  const Outcome mismatch = entry.manifest ? attempt([&] { manifest.match(*entry.manifest); }) : std::nullopt;
  if (mismatch) engine_.cancel(op, *mismatch);
  return !mismatch;
}

void Process::start_copy(OpId op, Entry& entry, End* end, wire::Route route, Loan& loan) {
  if (entry.memory.size == 0) return engine_.pull_ended(op, std::nullopt);
  const Duration pause = entry.is_spared || !schedule_.one_in(3) ? entry.pause : schedule_.any_scale(400ms);
  const auto copy = std::make_shared<Copy>(
      Copy::Plan{*this, end, route, loan, entry.memory, end != nullptr ? pause : 0s, entry.needs_permit},
      [this, op](const Outcome& outcome) { turn([&] { engine_.pull_ended(op, outcome); }); });
  if (route != wire::Route::kInline) return (entry.copy = copy)->start();
  if (const Outcome problem = attempt([&] { copy->land_inline(); })) {
    engine_.cancel(op, *problem);
  } else {
    engine_.pull_ended(op, std::nullopt);
  }
}

}  // namespace towline::sim
