#include "base/options.h"

#include <algorithm>
#include <cstdio>
#include <memory>
#include <utility>

#include "base/address.h"
#include "base/error.h"
#include "base/machine.h"

namespace towline {
namespace {

void check_range(std::string_view name, double value, double least, double most) {
  if (!(value >= least && value <= most)) {
    fail(Code::kInvalidArgument, Reason::kBadSetting, name, " must be from ", least, " to ", most, ", not ",
         value);
  }
}

std::string read_token(const std::string& path) {
  constexpr std::size_t kMaxBytes = 64 * kKiB;
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string text(kMaxBytes + 1, '\0');
  if (file) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    const int problem = errno;
    if (problem == EMFILE) fail_errno(Code::kUnavailable, "it cannot be read", problem);
    fail(Code::kInvalidArgument, Reason::kBadSetting, "it cannot be read: ", errno_error(problem));
  }
  if (text.size() > kMaxBytes)
    fail(Code::kInvalidArgument, Reason::kBadSetting, "it has more than ", format_size(kMaxBytes));
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (trim(text).empty()) fail(Code::kInvalidArgument, Reason::kBadSetting, "it is empty");
  return std::string(trim(text));
}

}  // namespace

std::vector<std::string> checked_ranks(const std::vector<std::string>& addresses) {
  std::vector<std::string> ranks;
  std::size_t bytes = 0;
  for (const std::string& address : addresses) {
    bytes += ranks.emplace_back(Address::of_peer(address).text()).size();
  }
  if (ranks.size() > kMaxRanks || bytes > kMaxRankBytes) {
    fail(Code::kInvalidArgument, Reason::kLimit, "a list has at most ", kMaxRanks, " addresses, of ",
         format_size(kMaxRankBytes), " in all");
  }
  return ranks;
}

void check_roster(const std::vector<std::string>& ranks) {
  if (const Outcome problem = attempt([&] { checked_ranks(ranks); })) {
    malformed("a node's ranks are malformed: ", problem->what());
  }
}

std::optional<int> parse_device(std::string_view text) {
  const std::string device = fold(text);
  if (device == "cpu" || device == "cpu:0") return kHost;
  if (device == "cuda") return std::nullopt;
  const auto ordinal = device.starts_with("cuda:") ? to_integer(trim(device.substr(5))) : std::nullopt;
  if (!ordinal || *ordinal > 65535) {
    fail(Code::kInvalidArgument, Reason::kBadSetting, "device: ", quote(text),
         R"( is not "cpu", "cuda" or such as "cuda:1")");
  }
  return static_cast<int>(*ordinal);
}

GpuNic parse_gpu_nic(std::string_view entry) {
  const std::size_t equals = entry.find('=');
  std::string gpu = fold(entry.substr(0, equals));
  const std::string nic = equals == std::string_view::npos ? "" : fold(entry.substr(equals + 1));
  if (gpu.starts_with("cuda:")) gpu.erase(0, 5);
  // nvidia-smi writes the PCI domain with eight digits, and lspci leaves it out.
  constexpr std::size_t kAddressLength = std::string_view("0000:3b:00.0").size();
  const bool is_address = gpu.size() >= 7 && gpu[gpu.size() - 2] == '.' && gpu[gpu.size() - 5] == ':';
  if (is_address) gpu = ("0000:" + gpu).substr(gpu.size() + 5 - kAddressLength);
  const bool is_a_name =
      !nic.empty() && nic.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-.:") == std::string::npos;
  if (!is_a_name || (!is_address && !to_integer(gpu))) {
    fail(Code::kInvalidArgument, Reason::kBadSetting, "gpu_nics: ", quote(entry),
         " does not name one GPU and one NIC",
         hint("write 0=mlx5_0 or 0000:3b:00.0=mlx5_0, with commas between the pairs"));
  }
  return {gpu, nic};
}

std::string name_of_device(int device) { return device == kHost ? "cpu" : cat("cuda:", device); }

Options resolved(Options options) {
  options.ranks = about("ranks", [&] { return checked_ranks(options.ranks); });
  check_range("delivery_ttl", options.delivery_ttl.count(), 0.05, 86400);
  check_range("peer_timeout", options.peer_timeout.count(), 0.05, 86400);
  check_range("max_lease", options.max_lease.count(), 0.05, 86400);
  check_range("receive_share", options.receive_share, 0, 1);
  check_range("threads", options.threads, 0, 256);
  check_range("streams", options.streams, 0, kMaxStreams);
  check_range("gid_index", options.gid_index.value_or(0), 0, 255);
  check_range("traffic_class", options.traffic_class, 0, 255);
  check_range("service_level", options.service_level, 0, 15);
  check_range("ack_timeout", options.ack_timeout, 8, 24);
  check_range("pkey_index", options.pkey_index, 0, 255);
  std::ranges::for_each(options.gpu_nics, parse_gpu_nic);
  parse_device(options.device);
  if (const std::string path = std::exchange(options.token_file, {}); !path.empty()) {
    if (!options.token.empty()) {
      fail(Code::kInvalidArgument, Reason::kBadSetting,
           "both token (TOWLINE_TOKEN) and token_file (TOWLINE_TOKEN_FILE) are set",
           hint("keep one of them"));
    }
    options.token = about(cat("token_file \"", printable(path), '"'), [&] { return read_token(path); });
  }

  // The caps keep a node from taking over a large server that it shares with the model.
  const unsigned cores = usable_cores();
  if (options.threads == 0) options.threads = std::min(cores, std::clamp(cores / 2, 8U, 32U));
  if (options.streams == 0) options.streams = std::min(cores, std::clamp(cores / 8, 4U, 8U));
  return options;
}

}  // namespace towline
