// How the runtime carries out each action of the protocol.
#include "base/safeguard.h"
#include "memory/checksum.h"
#include "memory/copy.h"
#include "node/runtime.h"

namespace towline {

Source Source::select(const std::vector<Tensor>& tensors, const Selection& selection) const {
  if (selection.empty()) return *this;
  const std::vector<View> views = views_of(tensors, selection);
  auto part = std::make_shared<Manifest>(*manifest);
  for (std::size_t index = 0; index < views.size(); ++index) {
    part->tensors[index].shape = views[index].shape();
  }
  return {std::move(part), std::make_shared<Layout>(Layout::of_views(views))};
}

void Runtime::perform(protocol::Dial& action) {
  if (network_) network_->dial(action.address);
}

void Runtime::perform(protocol::Send& action) {
  if (network_) network_->send(action.session, std::move(action.message));
}

void Runtime::perform(protocol::HangUp& action) {
  permits_.erase(action.session);
  network_->hang_up(action.session, action.why, action.is_trouble);
}

void Runtime::perform(protocol::Reserved& action) {
  Entry& entry = entries_.at(action.op);
  entry.slot = own(action.slot, [slot = action.slot](protocol::Engine& engine) { engine.free_slot(slot); });
  if (entry.receives) return;
  entry.result.item.tensors.push_back({.owner = std::move(entry.slot)});
  aftermath_.completions.push_back({entry.operation, std::nullopt, std::move(entry.result)});
  entries_.erase(action.op);
}

void Runtime::perform(protocol::Lend& action) {
  if (!engine_.is_lent(action.claim, action.item) || hold(entries_.at(action.item), action)) return;
  const Outcome problem = attempt([&] {
    Entry& entry = entries_.at(action.item);
    entry.bytes_inline = 0;  // The target of a write has set them aside, and reads instead.
    Source source = entry.memory.select(entry.tensors, action.select);
    if (!action.select.empty()) source.layout = std::make_shared<Layout>(pool_->locate(*source.layout));
    const bool needs_sum = source.checksum == 0 && (options_.checksum || action.abilities.verify);
    needs_sum ? sum_and_grant(action, std::move(source)) : grant(action, source);
  });
  if (problem) engine_.decline(action.claim, *problem);
}

void Runtime::perform(protocol::Recall& action) {
  if (action.was_consumed)
    count_sent(action.claim.session, network_->transport(action.claim.session), action.bytes);
  const auto memory = leased_.extract(action.claim);
  if (memory) network_->close_lease(action.claim);
  if (stop_sum(action.claim) && (!memory || memory.mapped()->gate.close())) engine_.recalled(action.claim);
}

void Runtime::perform(protocol::StartPull& action) {
  if (!engine_.is_copying(action.op) || hold(entries_.at(action.op), action)) return;
  report_start(action.op, [&] { return start_copy(action, entries_.at(action.op)); });
}

void Runtime::perform(protocol::StopPull& action) {
  const Entry& entry = entries_.at(action.op);
  if (entry.summing ? entry.summing->stop() : !entry.transfer || entry.transfer->stop()) {
    engine_.pull_ended(action.op, Error(Code::kCancelled, "stopped"));
  }
}

void Runtime::perform(protocol::Fill& action) {
  std::vector<Tensor> tensors = action.manifest->place(pool_->address(action.slot), pool_device_, pool_);
  Source memory{action.manifest, std::make_shared<Layout>(pool_->layout(action.slot, *action.manifest)),
                action.checksum};
  if (action.returned != 0) tensors = entries_.at(action.returned).handed.value().tensors;
  Layout destination = action.returned != 0 ? Layout::of(tensors) : *memory.layout;
  entries_.emplace(action.op, Entry{.verb = "parcel",
                                    .tensors = std::move(tensors),
                                    .memory = std::move(memory),
                                    .destination = std::move(destination)});
}

void Runtime::perform(protocol::Hand& action) {
  Entry& entry = entries_.at(action.op);
  if (!entry.slot)
    entry.slot =
        own(action.slot, [parcel = action.parcel](protocol::Engine& engine) { engine.let_go(parcel); });
  if (entry.result.receipt) entry.result.receipt->manifest = action.manifest;
  if (!entry.into_pool) {
    entry.handed = {action.manifest->place(PoolRoom::of(entry.slot).address(), pool_device_, entry.slot),
                    action.metadata};
    for (Tensor& tensor : entry.handed->tensors) tensor.read_only = action.is_shared;
  }
  if (hold(entry, action)) return;
  entry.result.item.metadata = std::move(action.metadata);
  entry.checksum = action.checksum;
  report_start(action.op, [&] {
    Layout destination = destination_of(entry, *action.manifest);
    for (Tensor& tensor : entry.tensors) tensor.read_only = entry.into_pool && action.is_shared;
    if (entry.into_pool || destination.size() == 0) return false;
    copy_handed(action.op, std::move(destination));
    return true;
  });
}

void Runtime::perform(protocol::Label& action) {
  protocol::Receipt& receipt = *entries_.at(action.op).result.receipt;
  receipt.tag.group = std::move(action.group);
  receipt.content = std::move(action.content);
}

void Runtime::perform(protocol::Warn& action) {
  if (options_.log) aftermath_.logs.emplace_back(LogLevel::kWarning, std::move(action.line));
}

void Runtime::perform(protocol::Open& action) {
  entries_.emplace(action.op, raw_entry("open", "", located(std::move(action.layout))))
      .first->second.needs_permit = action.is_write;
}

void Runtime::perform(protocol::Extend& action) { permit_of(action.session)->extend(action.until); }

void Runtime::perform(protocol::SendWrite& action) {
  Entry& entry = entries_.at(action.write.request);
  const Layout& source = *entry.memory.layout;
  if (source.size() <= wire::kMaxInlineBytes && source.device() == kHost && !entry.wait &&
      !options_.checksum && network_->has_room(action.session)) {
    // If the memory is gone, the target reads instead, and that fails the write.
    attempt([&] { action.write.payload = packed(source); });
  }
  entry.session = action.session;
  entry.transport = network_->transport(action.session);
  entry.bytes_inline = action.write.payload.size();
  network_->send(action.session, std::move(action.write));
}

void Runtime::perform(protocol::Results& action) {
  entries_.at(action.op).result = {{}, std::move(action.ranks), action.number};
}

void Runtime::perform(protocol::Notify& action) {
  if (action.event.address.empty()) action.event.address = address_;
  entries_.at(action.watch).events->add(std::move(action.event));
}

void Runtime::perform(protocol::Finish& action) {
  Entry& entry = entries_.at(action.op);
  if (!action.outcome) count_success(entry);
  if (!entry.operation) return;
  if (!action.outcome && entry.receives) entry.result.item.tensors = std::move(entry.tensors);
  if (!action.outcome && !entry.content.empty()) {
    shelve(entry.content, entry.result.item, entry.result.receipt->manifest->ties);
  }
  if (action.outcome && entry.handed && !TOWLINE_WITHOUT(keeping_delivery_of_failed_take) &&
      !protocol::is_corrupt(action.outcome)) {
    keep_returned(std::move(entry.result.receipt), *entry.handed);
  }
  aftermath_.completions.push_back({entry.operation,
                                    action.outcome ? Outcome(blame(entry, *action.outcome)) : std::nullopt,
                                    std::move(entry.result)});
}

void Runtime::perform(protocol::Forget& action) {
  Entry entry = std::move(entries_.extract(action.op).mapped());
  if (entry.events) entry.events->end();
  aftermath_.forgotten.push_back(std::move(entry));
}

void Runtime::grant(const protocol::Lend& lend, const Source& source) {
  const protocol::RemoteRequestId claim = lend.claim;
  const auto on_recalled = [weak = weak_from_this(), claim] {
    enter(weak, [claim](Runtime& self) { self.engine_.recalled(claim); });
  };
  const auto on_failure = [weak = weak_from_this(), claim](const Error& why) {
    enter(weak, [&](Runtime& self) {
      self.engine_.decline(claim, make_error(why.code(), "at the peer, ", why.what()));
    });
  };
  const Layout& layout = *source.layout;
  wire::Grant grant{.request = claim.request,
                    .manifest = *source.manifest,
                    .checksum = source.checksum,
                    .is_for_anybody = lend.is_for_anybody};
  if (layout.size() <=
      (network_->has_room(claim.session) && layout.device() == kHost ? wire::kMaxInlineBytes : 0)) {
    grant.route = wire::Route::kInline;
    grant.payload = packed(layout);
  } else {
    const auto& memory = leased_[claim] = std::make_shared<LeasedMemory>(layout, on_recalled, on_failure);
    network_->open_lease(claim, memory, lend.abilities, grant);
  }
  engine_.granted(claim, layout.size());
  network_->send(claim.session, std::move(grant));
}

// An item of no bytes has no slot, and is not worth one.
void Runtime::shelve(const std::string& content, Item& item, const Ties& ties) {
  for (Tensor& tensor : item.tensors) tensor.read_only = true;
  const auto manifest = std::make_shared<Manifest>(Manifest::of(item.tensors, item.metadata));
  if (manifest->placed_bytes() == 0) return;
  manifest->ties = ties;
  engine_.shelve(content, manifest, PoolRoom::of(item.tensors.front().owner).slot);
}

std::shared_ptr<void> Runtime::own(const Slot& slot, std::function<void(protocol::Engine&)> give_back) {
  const auto room = std::make_shared<PoolRoom>(PoolRoom{pool_, slot});
  return cuda::stream_aware_owner(room.get(),
                                  [weak = weak_from_this(), room, give_back = std::move(give_back)] {
                                    enter(weak, [&](Runtime& self) { give_back(self.engine_); });
                                  });
}

// `start` returns false if the payload is already in place. One that fails halfway may have left work behind,
// so it is fenced like any other failure.
void Runtime::report_start(protocol::OpId op, const std::function<bool()>& start) {
  bool under_way = false;
  if (const Outcome problem = attempt([&] { under_way = start(); })) {
    engine_.cancel(op, *problem);
  } else if (!under_way) {
    engine_.pull_ended(op, std::nullopt);
  }
}

// Runs a job whose source is in this process.
void Runtime::copy_here(protocol::OpId op, Layout destination, std::shared_ptr<const Permit> permit,
                        CopyJob job) {
  Entry& entry = entries_.at(op);
  entry.destination = destination;
  job.transfer = entry.transfer = std::make_shared<Transfer>(
      std::move(destination),
      [weak = weak_from_this(), op](const Outcome& outcome) {
        enter(weak, [&](Runtime& self) { self.on_copy_ended(op, outcome); });
      },
      std::move(permit), kNever, waiter_of(entry));
  network_->submit(std::make_shared<CopyJob>(std::move(job)));
}

void Runtime::copy_handed(protocol::OpId op, Layout destination) {
  const Layout source = pool_->locate(Layout::of(entries_.at(op).handed.value().tensors));
  copy_here(op, std::move(destination), nullptr,
            {.copy = [source](const Layout& to, Range chunk) { copy(source, to, chunk); },
             .source_device = source.device()});
}

Transfer::Waiter Runtime::waiter_of(const Entry& entry) {
  return [weak = std::weak_ptr(entry.operation)](const std::shared_ptr<const CopyJob>& job) {
    const auto operation = weak.lock();
    return operation && operation->lend_waiter(job);
  };
}

const std::shared_ptr<Permit>& Runtime::permit_of(protocol::SessionId session) {
  std::shared_ptr<Permit>& permit = permits_[session];
  if (!permit) permit = std::make_shared<Permit>();
  return permit;
}

Layout Runtime::destination_of(Entry& entry, const Manifest& manifest) {
  if (entry.is_raw) return *entry.memory.layout;
  if (entry.into_pool) {
    entry.tensors =
        manifest.place(entry.slot ? PoolRoom::of(entry.slot).address() : nowhere(), pool_device_, entry.slot);
    return entry.slot ? pool_->layout(PoolRoom::of(entry.slot).slot, manifest) : Layout();
  }
  if (manifest.tensors == entry.memory.manifest->tensors) return *entry.memory.layout;
  std::vector<Tensor> ordered;
  for (const std::size_t index : manifest.match(*entry.memory.manifest)) {
    ordered.push_back(entry.tensors[index]);
  }
  return pool_->locate(Layout::of(ordered));
}

bool Runtime::start_copy(protocol::StartPull& action, Entry& entry) {
  wire::Grant& grant = action.grant;
  const std::shared_ptr<Permit>& permit = permit_of(action.session);
  if (entry.result.is_in_out && !entry.memory.manifest->ties.empty())
    grant.manifest.check_fit(*entry.memory.manifest);
  Layout destination = entry.destination = destination_of(entry, grant.manifest);
  entry.result.item.metadata = std::move(grant.manifest.metadata);
  if (const auto& receipt = entry.result.receipt) {
    receipt->manifest = std::make_shared<Manifest>(std::move(grant.manifest));
    receipt->is_for_anybody = grant.is_for_anybody;
    receipt->incarnation = engine_.incarnation_at(receipt->address);
  }
  entry.transport = network_->transport(action.session);
  entry.session = action.session;
  entry.bytes = destination.size();
  entry.checksum = grant.checksum;

  if (grant.route == wire::Route::kInline || entry.bytes == 0) {
    if ((grant.payload.size() != entry.bytes && !TOWLINE_WITHOUT(inline_size_check)) ||
        entry.bytes > wire::kMaxInlineBytes) {
      fail(Code::kRefused, "the peer sent a payload of the wrong size");
    }
    entry.route = Route::kInline;
    const Time deadline = entry.needs_permit ? permit->deadline() : kNever;
    if (destination.device() != kHost) {
      const auto unpack = [payload = std::move(grant.payload), deadline](const Layout& to, Range chunk) {
        scatter(payload.data() + chunk.offset, to, chunk, deadline);
      };
      copy_here(action.op, std::move(destination), entry.needs_permit ? permit : nullptr, {.copy = unpack});
      return true;
    }
    scatter(grant.payload.data(), destination, {0, entry.bytes}, deadline);
    if (entry.checksum != 0) Checksum::compare(entry.checksum, Checksum::of(destination));
    return false;
  }

  start_transfer(action.session, grant, std::move(destination));
  return true;
}

void Runtime::start_transfer(protocol::SessionId session, const wire::Grant& grant, Layout destination) {
  const protocol::OpId op = grant.request;
  Entry& entry = entries_.at(op);
  entry.transfer = std::make_shared<Transfer>(
      std::move(destination),
      [weak = weak_from_this(), session, op](const Outcome& outcome) {
        enter(weak, [&](Runtime& self) { self.on_transfer_ended(session, op, outcome); });
      },
      entry.needs_permit ? permit_of(session) : nullptr, engine_.deadline_of(op), waiter_of(entry));
  entry.route = Route::kInline;
  network_->fetch(session, grant, entry.transfer);
}

void Runtime::on_transfer_ended(protocol::SessionId session, protocol::OpId op, const Outcome& outcome) {
  if (!outcome || !engine_.is_copying(op) ||
      !network_->fall_back(session, entries_.at(op).transfer->route(), *outcome)) {
    return on_copy_ended(op, outcome);
  }
  const Outcome problem = attempt([&] {
    start_transfer(session, {.request = op, .route = wire::Route::kLane},
                   entries_.at(op).transfer->destination());
  });
  if (problem) engine_.cancel(op, *problem);
}

}  // namespace towline
