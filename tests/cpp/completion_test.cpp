#include "node/completion.h"

#include <gtest/gtest.h>

namespace towline {
namespace {

std::shared_ptr<Completion> new_completion() {
  return std::make_shared<Completion>(std::weak_ptr<Executor>(), false);
}

TEST(Completion, AStreamHasNoStatusBeforeItsWrites) {
  const auto stream = new_completion();
  const auto first = new_completion();
  const auto second = new_completion();
  first->precede(stream);
  second->precede(stream);
  first->finish(std::nullopt, nullptr);
  stream->finish(Error(Code::kCancelled, "aborted"), nullptr);
  EXPECT_FALSE(stream->done());

  bool could_wait_for_the_stream = false;
  second->on_done([&] { could_wait_for_the_stream = stream->done(); });
  second->finish(std::nullopt, nullptr);
  EXPECT_TRUE(could_wait_for_the_stream);
  EXPECT_THROW(stream->result(), Error);
}

}  // namespace
}  // namespace towline
