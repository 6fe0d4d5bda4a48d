#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "towline/tensor.h"
#include "towline/trace.h"

namespace towline {

using Seconds = std::chrono::duration<double>;

enum class Transport : std::uint8_t { kAuto, kShm, kTcp, kRdma };

/// As the option is written, such as "tcp".
std::string_view name(Transport transport);

/// Numbered as in Python's `logging`. Later releases may add levels.
enum class LogLevel : std::uint8_t {
  kDebug = 10,    ///< A peer has come or gone.
  kWarning = 30,  ///< Trouble that no call reports.
};

/// The settings of a node. docs/reference/settings.md explains each.
struct Options {
  std::string listen = "127.0.0.1:0";
  std::string advertise{};
  std::string address_setting{};
  std::uint64_t pool = std::uint64_t{1} << 30U;
  std::string device = "cpu";
  Transport transport = Transport::kAuto;
  std::string token{};
  std::string token_file{};
  bool allow_anonymous = false;
  bool encrypt = true;
  bool isolate = false;
  bool checksum = false;
  Seconds peer_timeout{5};
  std::vector<std::string> ranks{};
  bool ranks_later = false;
  bool store = false;
  Seconds max_lease{600};
  Seconds delivery_ttl{300};
  double receive_share = 0.125;
  std::optional<bool> prefault{};
  std::string socket_dir{};
  unsigned threads = 0;
  unsigned streams = 0;
  std::uint64_t attach_limit = std::uint64_t{2} << 20U;
  std::vector<std::string> device_name{};
  std::optional<unsigned> gid_index{};
  unsigned traffic_class = 0;
  unsigned service_level = 0;
  unsigned ack_timeout = 16;
  unsigned pkey_index = 0;
  std::vector<std::string> gpu_nics{};
  /// Gets one line at a time, with no control characters. It runs on any thread, and must neither block nor
  /// throw.
  std::function<void(LogLevel, const std::string&)> log{};
  /// Runs on the caller's thread as a transfer starts, so that it can note the caller's trace. It returns
  /// what is to get that transfer's span, or null.
  std::function<SpanSink()> trace{};

  /// Sets one option from text, as in `set("pool", "256 MiB")`. Throws kInvalidArgument.
  void set(std::string_view name, std::string_view value);
  /// The defaults, overridden by the TOWLINE_* variables of all options but those named in `except`.
  static Options from_environment(const std::vector<std::string>& except = {});
};

/// Reads a size such as "4096", "1.5 GiB" or "200mb". Throws kInvalidArgument.
std::uint64_t parse_size(std::string_view text);
/// Writes a size such as "18.4 MiB".
std::string format_size(std::uint64_t bytes);

/// Polled about 20 times a second on the thread of a call that blocks. If it returns true, the call stops
/// waiting. Calls that end in `_async` ignore it.
using Interrupt = std::function<bool()>;

struct PutOptions {
  /// For an offer that no number of reads ends.
  static constexpr std::int64_t kAnyReaders = std::numeric_limits<std::int64_t>::max();

  /// The offer ends when this many reads have completed.
  std::int64_t readers = 1;
  /// How long the offer waits for readers. It may be infinite. A read that has started may outlast it.
  Seconds ttl{300};
  /// If false, readers copy from the caller's memory, which must not change until the operation ends.
  bool copy = true;
  /// How long to wait for pool space.
  Seconds timeout{30};
  std::string group{};
  Interrupt interrupt{};
  /// If set, the item grows: only so many bytes of its payload are written, until `Op::set_ready` says more.
  /// Readers copy each part as it becomes ready. It needs `copy` to be false.
  std::optional<std::uint64_t> ready{};
  /// If false, the first read that fails or is given up ends the offer in kExpired.
  bool retries = true;
};

struct GetOptions {
  /// The deadline of the whole operation. Zero fetches the item only if it is already there.
  Seconds timeout{30};
  /// Where the tensors land, matched by name. Without it they land in the pool.
  std::optional<std::vector<Tensor>> out{};
  /// The part of each tensor to read.
  Selection select{};
  std::string group{};
  Interrupt interrupt{};
  /// If not empty, the item becomes resident under this id, as pushed content does. It cannot go with `out`,
  /// or with a `select` of a part.
  std::string content{};
  /// If not empty, only these tensors are read. Of two parts that name a tensor, the longer path counts.
  std::vector<Part> only{};
};

struct PushOptions {
  /// Names the item's bytes, which never change. Ranks then copy them once, and keep them in their caches.
  std::string content{};
  /// As for a put.
  bool copy = true;
  /// The deadline of the whole operation, cut to an hour. Zero waits neither for a rank to start nor for
  /// room.
  Seconds timeout{30};
  std::string group{};
  Interrupt interrupt{};
};

struct TakeOptions {
  /// Zero takes the delivery only if it is ready.
  Seconds timeout{30};
  /// As for a get. A push that finds this take waiting lands here directly, unless it is to be cached.
  std::optional<std::vector<Tensor>> out{};
  /// If not empty, the content that the delivery must have.
  std::string content{};
  Interrupt interrupt{};
  /// If false, `out` may be memory that other operations have too. The caller keeps their copies apart.
  bool exclusive = true;
};

}  // namespace towline
