// Allocations fail at each point of a conversation between two nodes, on whichever thread makes them. The
// process lives, every operation ends, what succeeds is exact, and the nodes are as good as new afterwards.
#include <unistd.h>

#include <cstdlib>

#include "node_fixture.h"

// The sanitizers have an allocator of their own.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

namespace {

// Counts down with each try to allocate. Those from zero to `-shortage_length` fail.
constexpr std::int64_t kPlenty = std::numeric_limits<std::int64_t>::max();
std::atomic<std::int64_t> until_shortage = kPlenty;
std::atomic<std::int64_t> shortage_length = 0;

}  // namespace

void* operator new(std::size_t size) {
  while (true) {
    const std::int64_t left = shortage_length == 0 ? kPlenty : until_shortage--;
    const bool fails = left <= 0 && -left < shortage_length;
    if (void* block = fails ? nullptr : std::malloc(std::max<std::size_t>(size, 1))) return block;
    const std::new_handler handler = std::get_new_handler();
    if (handler == nullptr) throw std::bad_alloc();
    handler();
  }
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*size*/) noexcept { std::free(block); }

namespace towline {
namespace {

class Conversation {
 public:
  explicit Conversation(const Options& options) : source_(options), reader_(options) {
    for (const std::vector<char>* bytes : {&bulk_, &small_}) expose_all(source_, *bytes);
    for (const std::vector<char>* bytes : {&written_, &noted_}) expose_all(reader_, *bytes);
    ops_.reserve(32);
  }

  void hold() {
    const std::string& there = source_.address();
    const std::string& here = reader_.address();
    start([&] { return source_.put("small", {{view_of(small_)}}, {.group = "all"}); });
    finish([&] { return reader_.get_async(there, "small", {.timeout = kShort}); }, small_);
    start([&] { return reader_.get_async(there, "absent", {.group = "doomed"}); });
    start([&] { return source_.put("bulk", {{view_of(bulk_)}}, {.copy = false, .group = "all"}); });
    finish([&] { return reader_.get_async(there, "bulk", {kShort, {{view_of(got_)}}}); }, bulk_, &got_);
    std::optional<Watch> watch;
    attempt([&] { watch = reader_.watch(); });
    start(
        [&] { return source_.push({here}, "pushed", {{view_of(bulk_)}}, {"content", true, kShort, "all"}); });
    finish([&] { return reader_.take_async("pushed", {kShort}); }, bulk_);
    finish([&] { return write(bulk_, written_); }, bulk_, &written_);
    finish([&] { return write(small_, noted_); }, small_, &noted_);
    attempt([&] { reader_.cancel(std::nullopt, "doomed"); });
    attempt([&] { reader_.stats(); });
  }

  void expect_recovery() {
    EXPECT_EQ(wrong_results_, 0);
    for (const Op& op : ops_) op.cancel();
    ops_.clear();
    for (Node* node : {&source_, &reader_}) {
      node->cancel(std::nullopt, "all");
      const auto is_as_new = [&] {
        node->clear_cache();
        const Stats stats = node->stats();
        return stats.pool_bytes_used + stats.leases + stats.offers + stats.gets + stats.pushes + stats.takes +
                   stats.deliveries + stats.waiting_readers ==
               0;
      };
      EXPECT_TRUE(becomes_true(is_as_new));
    }
    const Op offer = source_.put("last", {{view_of(bulk_)}}, {.readers = 1000});
    EXPECT_TRUE(becomes_true([&] { return !end_of(reader_.get_async(source_.address(), "last")); }));
    EXPECT_TRUE(becomes_true([&] { return !end_of(write(bulk_, written_)); }));
    offer.cancel();
  }

 private:
  static constexpr Seconds kShort{0.05};

  Op write(const std::vector<char>& from, const std::vector<char>& to) {
    return source_.raw().write(
        reader_.address(), {std::array{start_of(from)}, std::array{start_of(to)}, std::array{from.size()}},
        {.timeout = shortage_length > 0 ? kShort : Seconds(30), .note = Note{"a", "b"}});
  }

  template <class Call>
  bool start(const Call& call) {
    return !attempt([&] { ops_.push_back(call()); });
  }

  template <class Call>
  void finish(const Call& call, const std::vector<char>& expected, const std::vector<char>* out = nullptr) {
    Item item;
    if (!start(call) || attempt([&] { item = ops_.back().result(); })) return;
    const bool is_exact = out != nullptr ? *out == expected
                                         : item.tensors.size() == 1 &&
                                               std::ranges::equal(bytes_in(item.tensors.front()), expected);
    wrong_results_ += is_exact ? 0 : 1;
  }

  std::vector<char> small_ = pattern(100);
  std::vector<char> noted_ = std::vector<char>(small_.size());
  std::vector<char> bulk_ = pattern(100 * kKiB);
  std::vector<char> got_ = std::vector<char>(bulk_.size());
  std::vector<char> written_ = got_;
  Node source_;
  Node reader_;
  std::vector<Op> ops_;
  int wrong_results_ = 0;
};

struct Shortage {
  Transport transport;
  std::int64_t length;
};

constexpr unsigned kLongestRound = 120;

class Starved : public testing::TestWithParam<Shortage> {};

// STARVE_EVERY=1 tries each allocation, which takes minutes.
TEST_P(Starved, NodesSurviveAndRecover) {
  const char* const chosen = ::secure_getenv("STARVE_EVERY");
  const char* const from = ::secure_getenv("STARVE_FROM");
  const std::int64_t stride = chosen != nullptr ? std::stoll(chosen) : 37;
  const Options options{
      .pool = kMiB, .transport = GetParam().transport, .token = "token", .peer_timeout = Seconds(1)};
  std::int64_t first = from != nullptr ? std::stoll(from) : 0;
  for (bool has_struck = true; has_struck && !HasFailure(); first += stride) {
    SCOPED_TRACE(cat("STARVE_FROM=", first));
    if (chosen != nullptr) std::cerr << "STARVE_FROM=" << first << '\n';
    Conversation conversation(options);
    ::alarm(kLongestRound);
    until_shortage = first;
    shortage_length = GetParam().length;
    conversation.hold();
    has_struck = until_shortage < 0;
    shortage_length = 0;
    conversation.expect_recovery();
    ::alarm(0);
  }
  EXPECT_GT(first, 300) << "the conversation allocates";
}

INSTANTIATE_TEST_SUITE_P(Shortages, Starved,
                         testing::Values(Shortage{Transport::kShm, 1}, Shortage{Transport::kTcp, 1},
                                         Shortage{Transport::kShm, 6}, Shortage{Transport::kTcp, 6}));

}  // namespace
}  // namespace towline

#endif
