#include "towline/op.h"

#include "node/operation.h"

namespace towline {

bool Op::done() const {
  operation_->check_process();
  return operation_->done();
}

Item Op::result(std::optional<Seconds> timeout, const Interrupt& interrupt) const {
  operation_->check_process();
  if (!operation_->wait(timeout ? Clock::now() + to_duration(*timeout, "timeout") : kNever, interrupt)) {
    fail(Code::kPending, "the operation has not ended; wait again, or cancel it");
  }
  return operation_->result();
}

std::vector<RankResult> Op::ranks() const { return operation_->details().ranks; }
std::size_t Op::cancelled_count() const { return operation_->details().number; }

bool Op::cancel() const {
  operation_->check_process();
  return operation_->cancel();
}

void Op::cancel_async() const {
  operation_->check_process();
  operation_->start_cancel();
}

void Op::on_done(std::function<void()> callback) const {
  operation_->check_process();
  operation_->on_done(std::move(callback));
}

}  // namespace towline
