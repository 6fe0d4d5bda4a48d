#include "towline/op.h"

#include "node/completion.h"

namespace towline {

bool Op::done() const {
  completion_->check_process();
  return completion_->done();
}

Item Op::result(std::optional<Seconds> timeout, const Interrupt& interrupt) const {
  completion_->check_process();
  if (!completion_->wait(timeout ? Clock::now() + to_duration(*timeout, "timeout") : kNever, interrupt)) {
    fail(Code::kPending, "the operation has not ended; wait again, or cancel it");
  }
  return completion_->result();
}

std::vector<RankResult> Op::ranks() const { return completion_->ranks(); }
std::size_t Op::cancelled_count() const { return completion_->number(); }

std::vector<std::string> Op::readers() const {
  completion_->check_process();
  return completion_->readers();
}

Op Op::copied() const {
  completion_->check_process();
  return Completion::handle(completion_->copied());
}

bool Op::cancel() const {
  completion_->check_process();
  return completion_->cancel();
}

void Op::cancel_async() const {
  completion_->check_process();
  completion_->start_cancel();
}

void Op::set_ready(std::uint64_t bytes) const {
  completion_->check_process();
  completion_->grow(bytes);
}

void Op::on_done(std::function<void()> callback) const {
  completion_->check_process();
  completion_->on_done(std::move(callback));
}

}  // namespace towline
