#include "protocol/op_table.h"

namespace towline::protocol {
namespace {

constexpr std::size_t kMostRecent = 64;

bool can_be_named(const Operation& op) {
  return op.verb <= Verb::kTake || op.verb == Verb::kDescribe || op.verb == Verb::kStream ||
         op.verb == Verb::kFollow || op.verb == Verb::kReturned;
}

}  // namespace

Operation& OpTable::add(std::unique_ptr<Operation>&& op) {
  if (recent_count_ == kMostRecent) {
    Operation& oldest = *recent_.front();
    List<Operation>& same_key = by_key_[oldest.tag.key];
    by_group_[oldest.tag.group].push_back(oldest.by_group);
    same_key.push_back(oldest.by_key);
    --recent_count_;
  }
  Operation& added = ops_.add(std::move(op));
  if (added.turn == 0) added.turn = ++last_turn_;
  ++counts_.back();
  if (!can_be_named(added)) return added;
  recent_.push_back(added.by_key);
  ++recent_count_;
  return added;
}

std::unique_ptr<Operation> OpTable::take(Operation& op) {
  if (op.by_group.is_linked()) {
    by_key_.remove(op.tag.key, op.by_key);
    by_group_.remove(op.tag.group, op.by_group);
  } else if (op.by_key.is_linked()) {
    op.by_key.unlink();
    --recent_count_;
  }
  --counts_.back();
  return ops_.take(op.id);
}

std::vector<OpId> OpTable::find(const Filter& filter) const {
  std::vector<OpId> found;
  const auto search = [&](const List<Operation>& line) {
    for (const Operation& op : line) {
      if (op.stage != Stage::kEnded && filter.matches(op.tag)) found.push_back(op.id);
    }
  };
  if (const auto* line = filter.key ? by_key_.find(*filter.key) : by_group_.find(filter.group.value_or("")))
    search(*line);
  search(recent_);
  return found;
}

void OpTable::set_role(Operation& op, Role role) {
  --counts_.at(static_cast<std::size_t>(op.stage == Stage::kUnfenced ? Role::kNone : op.role));
  ++counts_.at(static_cast<std::size_t>(op.role = role));
}

void OpTable::set_unfenced(Operation& op) {
  --counts_.at(static_cast<std::size_t>(op.role));
  ++counts_.back();
  op.stage = Stage::kUnfenced;
}

}  // namespace towline::protocol
