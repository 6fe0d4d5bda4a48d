// What keeps an item that was used up at its source, and then did not reach its caller.
#include "node/turn.h"

namespace towline {

void Runtime::give_back(std::shared_ptr<protocol::Receipt> receipt, Item item) {
  const Turn turn(*this);
  keep_returned(std::move(receipt), std::move(item));
}

void Runtime::keep_returned(std::shared_ptr<protocol::Receipt> receipt, Item item) {
  receipt->manifest = std::make_shared<Manifest>(
      Manifest{receipt->manifest->tensors, item.metadata, receipt->manifest->ties});
  const protocol::OpId op = engine_.new_id();
  entries_.emplace(op, Entry{.verb = "returned", .result = {.receipt = receipt}, .handed = std::move(item)});
  const protocol::Filter same_key{.key = receipt->tag.key};
  engine_.give_back({op, std::move(receipt)});
  // A retry may have started before the task that it replaces got to give up.
  for (const protocol::OpId waiting : engine_.find(same_key)) {
    const auto found = entries_.find(waiting);
    if (found == entries_.end() || !found->second.result.receipt) continue;
    engine_.serve_waiting(waiting, *found->second.result.receipt, found->second.memory.manifest.get());
  }
}

void Runtime::perform(protocol::HandAgain& action) {
  Entry& entry = entries_.at(action.op);
  if (!entry.handed) {
    const Entry& returned = entries_.at(action.returned);
    entry.handed = returned.handed;
    entry.result.receipt = returned.result.receipt;
    entry.content.clear();  // The get that first received it has made it resident.
  }
  if (hold(entry, action)) return;
  const Item& item = entry.handed.value();
  entry.result.item.metadata = item.metadata;
  report_start(action.op, [&] {
    if (entry.into_pool) {
      entry.tensors = item.tensors;
      return false;
    }
    Layout destination = destination_of(entry, *entry.result.receipt->manifest);
    if (destination.size() == 0) return false;
    copy_handed(action.op, std::move(destination));
    return true;
  });
}

}  // namespace towline
