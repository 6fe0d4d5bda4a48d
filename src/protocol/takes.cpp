#include "protocol/takes.h"

namespace towline::protocol {

void Takes::add(OpId op, Take take) {
  timers_.set(op, take.deadline);
  by_key_[take.key].insert(op);
  takes_.emplace(op, std::move(take));
}

Takes::Take Takes::remove(OpId op) {
  Take take = std::move(takes_.extract(op).mapped());
  const auto line = by_key_.find(take.key);
  line->second.erase(op);
  if (line->second.empty()) by_key_.erase(line);
  timers_.clear(op);
  return take;
}

void Takes::fail(OpId op, const Error& why) {
  remove(op);
  context_.finish(op, why);
}

void Takes::fail_all(const std::string& key, const Error& why) {
  while (by_key_.contains(key)) fail(*by_key_.at(key).begin(), why);
}

std::optional<OpId> Takes::first(const std::string& key, const std::string& content,
                                 const Manifest& manifest) {
  while (by_key_.contains(key)) {
    const OpId op = *by_key_.at(key).begin();
    const Take& take = at(op);
    Outcome mismatch = take.out ? attempt([&] { manifest.check_fit(*take.out); }) : std::nullopt;
    if (!take.content.empty() && take.content != content) {
      mismatch = make_error(Code::kInvalidArgument, "the delivery has content ", quote(content), ", not ",
                            quote(take.content));
    }
    if (!mismatch) return op;
    fail(op, *mismatch);
  }
  return std::nullopt;
}

}  // namespace towline::protocol
