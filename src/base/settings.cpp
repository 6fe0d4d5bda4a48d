#include "base/settings.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <variant>

#include "base/error.h"

namespace towline {
namespace {

struct Setting {
  std::string_view name;
  std::variant<std::string Options::*, std::uint64_t Options::*, unsigned Options::*, bool Options::*,
               double Options::*, Seconds Options::*, Transport Options::*,
               std::vector<std::string> Options::*, std::optional<unsigned> Options::*,
               std::optional<bool> Options::*>
      member;
  /// scripts/build docs makes the manual's table from it.
  std::string_view help;
};

constexpr auto kSettings = std::to_array<Setting>({
    {"listen", &Options::listen,
     "The address that the node listens on, which is its only port. Port 0 takes any free port, and a range "
     "such as `host:15000-17000` takes a free port within it"},
    {"advertise", &Options::advertise,
     "The host, the port or both that peers must use if they differ from `listen`, as behind a port mapping. "
     "`node.address` then gives them"},
    {"address_setting", &Options::address_setting,
     "For a program that derives `listen` from a setting of its own: the name of that setting, which "
     "`towline doctor` then advises. The connectors and drop-ins set it"},
    {"pool", &Options::pool,
     "The size of the pool, which holds copied offers, received items and the tensors of `empty`. With 0, "
     "only `copy=False`, `out=`, `cancel` and `watch` work"},
    {"device", &Options::device,
     "Where the pool lies: `cpu`, a GPU such as `cuda:1`, or `cuda` for the current GPU"},
    {"transport", &Options::transport,
     "`auto`, `shm`, `tcp` or `rdma`. If you name a transport, the node uses it in both directions, and a "
     "transfer that cannot use it fails"},
    {"token", &Options::token,
     "The secret that all nodes share, which should be long and random. Without it, only processes of the "
     "same user on the same host can connect"},
    {"token_file", &Options::token_file,
     "A file that holds the token, such as a mounted secret. The node reads it once, when it starts"},
    {"allow_anonymous", &Options::allow_anonymous,
     "Lets anyone connect to a node that has no token. Set it at both ends"},
    {"encrypt", &Options::encrypt,
     "Whether nodes with a token use TLS 1.3 over TCP. A connection is unencrypted only if this is false at "
     "both ends"},
    {"isolate", &Options::isolate,
     "Uses only routes that copy, so that a peer sees no memory except the items that it reads"},
    {"checksum", &Options::checksum,
     "Compares a checksum of the source with one of the destination after each transfer. Setting it at one "
     "end is enough"},
    {"peer_timeout", &Options::peer_timeout,
     "How long a peer may be silent before it counts as dead. Each node may have its own value"},
    {"ranks", &Options::ranks,
     "The addresses of the ranks that a push to this node goes to. In a variable, join them with commas"},
    {"ranks_later", &Options::ranks_later, "Makes senders wait until the program has set `node.ranks`"},
    {"store", &Options::store, "Lets peers read this node's cache, and push to it without a `take`"},
    {"max_lease", &Options::max_lease,
     "The longest time that a live reader may take to read one of this node's offers"},
    {"delivery_ttl", &Options::delivery_ttl, "How long a pushed item waits to be taken before it expires"},
    {"receive_share", &Options::receive_share,
     "The share of the pool that offers may not fill, so that slow readers cannot keep this node from "
     "receiving. While the node has no offer, `empty` may use this share too"},
    {"prefault", &Options::prefault,
     "When the pool takes its memory, in huge pages where it can. `auto` takes it in the background from the "
     "pool's first use. `true` takes it at the start. `false` takes each page when it is first written, "
     "unless NICs or a GPU need the whole pool at the start"},
    {"socket_dir", &Options::socket_dir,
     "A folder that the pods on one host share, so that they can use the `shm` transport"},
    {"threads", &Options::threads,
     "The number of threads that copy between processes on this host. As many further threads carry the "
     "`stream` and `ring` routes for all peers. 0 means one for each core, up to 8, and with more than 16 "
     "cores one for every two cores, up to 32"},
    {"streams", &Options::streams,
     "The number of connections on which this node reads bulk data from each peer, at most 16. 0 means one "
     "for each core, up to 4, and with more than 32 cores one for every eight cores, up to 8"},
    {"attach_limit", &Options::attach_limit,
     "The largest item in this node's caller memory that neighbours read by the `attach` route. Raise it to "
     "move the work of copying from this node's threads to the reader's"},
    {"device_name", &Options::device_name,
     "The RDMA NICs to use, joined by commas. By default the node uses all. If its own variable is unset, "
     "`RDMA_DEVICE_NAME` applies"},
    {"gid_index", &Options::gid_index, "The index of the GID to use on every NIC"},
    {"traffic_class", &Options::traffic_class,
     "The traffic class of RDMA packets, up to 255. If its own variable is unset, `NCCL_IB_TC` applies"},
    {"service_level", &Options::service_level,
     "The service level of RDMA packets, up to 15. If its own variable is unset, `NCCL_IB_SL` applies"},
    {"ack_timeout", &Options::ack_timeout,
     "How long a NIC waits before it sends an RDMA packet again, which it does at most six times. The wait "
     "is 4.096 microseconds times 2 to this power, which may be from 8 to 24. Raise it on a congested "
     "fabric"},
    {"pkey_index", &Options::pkey_index,
     "The InfiniBand partition, as an index into the port's table, up to 255. If its own variable is unset, "
     "`NCCL_IB_PKEY` applies"},
    {"gpu_nics", &Options::gpu_nics,
     "The NICs that are nearest to each GPU, for a machine that hides its PCI layout: `0=mlx5_0,1=mlx5_1`. "
     "Name a GPU by its CUDA ordinal or its PCI address, once for each of its NICs. Python also takes a "
     "dict"},
});

constexpr std::array<std::string_view, 4> kTransports = {"auto", "shm", "tcp", "rdma"};

[[noreturn]] void reject_value(std::string_view text, std::string_view expected) {
  fail(Code::kInvalidArgument, quote(text), " is not ", expected);
}

// Trimming matters for tokens: one read from a file usually ends in a newline.
void parse(std::string_view text, std::string& value) { value = trim(text); }

void parse(std::string_view text, std::uint64_t& bytes) { bytes = parse_size(text); }

void parse(std::string_view text, unsigned& count) {
  const std::string word = fold(text);
  const auto number = word == "auto"           ? 0
                      : word.starts_with("0x") ? to_integer(word.substr(2), 16)
                                               : to_integer(word);
  if (!number || *number > 65535) reject_value(text, "a count or \"auto\"");
  count = static_cast<unsigned>(*number);
}

void parse(std::string_view text, std::optional<unsigned>& index) {
  index.reset();
  if (fold(text) != "auto" && trim(text) != "-1") parse(text, index.emplace());
}

void parse(std::string_view text, bool& flag) {
  const std::string word = fold(text);
  flag = word == "1" || word == "true" || word == "yes" || word == "on";
  if (!flag && word != "0" && word != "false" && word != "no" && word != "off")
    reject_value(text, "true or false");
}

void parse(std::string_view text, std::optional<bool>& flag) {
  flag.reset();
  if (fold(text) != "auto") parse(text, flag.emplace());
}

// A number with one of two optional units, the first of which is `1 / divisor` of the plain number.
std::optional<double> scaled(std::string_view text, std::string_view small, double divisor,
                             std::string_view plain) {
  const std::string word = fold(text);
  const bool is_small = word.ends_with(small);
  const std::size_t unit = is_small ? small.size() : (word.ends_with(plain) ? plain.size() : 0);
  const auto number = to_real(trim(std::string_view(word).substr(0, word.size() - unit)));
  return number && is_small ? *number / divisor : number;
}

void parse(std::string_view text, double& share) {
  const auto number = scaled(text, "%", 100, "");
  if (!number) reject_value(text, "a fraction such as 0.25 or 25%");
  share = *number;
}

void parse(std::string_view text, Seconds& seconds) {
  const auto number = scaled(text, "ms", 1000, "s");
  if (!number) reject_value(text, "a time such as 5, 2.5s or 500ms");
  seconds = Seconds(*number);
}

void parse(std::string_view text, Transport& transport) {
  const auto* found = std::ranges::find(kTransports, fold(text));
  if (found == kTransports.end()) reject_value(text, "auto, shm, tcp or rdma");
  transport = static_cast<Transport>(found - kTransports.begin());
}

void parse(std::string_view text, std::vector<std::string>& list) {
  list.clear();
  std::istringstream parts{std::string(text)};
  for (std::string part; std::getline(parts, part, ',');) {
    if (!trim(part).empty()) list.emplace_back(trim(part));
  }
}

std::string show(const std::string& text) { return text; }
std::string show(std::uint64_t bytes) {
  return bytes > 0 && bytes % kMiB == 0 && parse_size(format_size(bytes)) == bytes ? format_size(bytes)
                                                                                   : cat(bytes);
}
std::string show(unsigned count) { return cat(count); }
std::string show(std::optional<unsigned> index) { return index ? cat(*index) : "auto"; }
std::string show(bool flag) { return flag ? "true" : "false"; }
std::string show(std::optional<bool> flag) { return flag ? show(*flag) : "auto"; }
std::string show(double share) { return cat(share); }
std::string show(Seconds seconds) { return cat(seconds.count(), " s"); }
std::string show(Transport transport) { return cat(name(transport)); }

std::string show(const std::vector<std::string>& list) {
  std::string text;
  for (const std::string& entry : list) text += cat(text.empty() ? "" : ",", entry);
  return text;
}

void assign(Options& options, const Setting& setting, std::string_view text, std::string_view origin) {
  const auto set = [&](auto member) { parse(text, options.*member); };
  if (const Outcome problem = attempt([&] { std::visit(set, setting.member); }))
    fail(problem->code(), Reason::kBadSetting, origin, ": ", *problem);
}

std::string variable_of(const Setting& setting) {
  std::string variable = cat("towline_", setting.name);
  for (char& letter : variable) letter = std::toupper(letter, std::locale::classic());
  return variable;
}

std::string_view value_of(const std::string& variable) {
  const char* value = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe): nothing here sets any.
  return value == nullptr ? "" : trim(value);
}

// A fabric is set up once for all the programs on it.
struct OthersVariable {
  /// A number that is out of range, such as NCCL's -1, is another program's business.
  bool has_a_value() const {
    unsigned number = 0;
    return !value_of(name).empty() &&
           (most == 0 || (!attempt([&] { parse(value_of(name), number); }) && number <= most));
  }

  std::string_view setting;
  const char* name;
  unsigned most = 0;
};

constexpr auto kOthersVariables = std::to_array<OthersVariable>({{"device_name", "RDMA_DEVICE_NAME"},
                                                                 {"traffic_class", "NCCL_IB_TC", 255},
                                                                 {"service_level", "NCCL_IB_SL", 15},
                                                                 {"pkey_index", "NCCL_IB_PKEY", 255}});

}  // namespace

std::string_view name(Transport transport) { return kTransports.at(static_cast<std::size_t>(transport)); }

void Options::set(std::string_view name, std::string_view value) {
  const std::string wanted = fold(name);
  std::string known;
  for (const Setting& setting : kSettings) {
    if (setting.name == wanted) return assign(*this, setting, value, setting.name);
    known += cat(known.empty() ? "" : ", ", setting.name);
  }
  fail(Code::kInvalidArgument, Reason::kBadSetting, "there is no setting ", quote(name),
       hint("the settings are ", known));
}

Options Options::from_environment(const std::vector<std::string>& except) {
  // The token is one setting with two names.
  const auto meaning = [](std::string_view name) { return name == "token_file" ? "token" : name; };
  Options options;
  for (const Setting& setting : kSettings) {
    if (std::ranges::find(except, meaning(setting.name), meaning) != except.end()) continue;
    const std::string variable = variable_of(setting);
    const auto* other = std::ranges::find(kOthersVariables, setting.name, &OthersVariable::setting);
    if (const std::string_view value = value_of(variable); !value.empty()) {
      assign(options, setting, value, variable);
    } else if (other != kOthersVariables.end() && other->has_a_value()) {
      assign(options, setting, value_of(other->name), other->name);
    }
  }
  return options;
}

std::vector<SettingText> describe(const Options& options) {
  std::vector<SettingText> all;
  for (const Setting& setting : kSettings) {
    const std::string value = std::visit([&](auto member) { return show(options.*member); }, setting.member);
    all.push_back({setting.name, variable_of(setting),
                   setting.name == "token" && !value.empty() ? "(hidden)" : value, setting.help});
  }
  return all;
}

Seconds parse_seconds(std::string_view text) {
  Seconds seconds{};
  parse(text, seconds);
  return seconds;
}

}  // namespace towline
