// What users and the kernel write as text.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/address.h"
#include "base/clock.h"
#include "base/options.h"
#include "memory/region.h"
#include "target.h"
#include "transport/verbs/topology.h"

namespace towline::fuzz {
namespace text {

using Seeds = std::vector<std::string>;

constexpr Code kInvalid = Code::kInvalidArgument;

/// What is before and after the first `mark`.
inline std::pair<std::string_view, std::string_view> halves(std::string_view text, char mark) {
  const std::size_t at = std::min(text.find(mark), text.size());
  return {text.substr(0, at), text.substr(std::min(at + 1, text.size()))};
}

inline void check_size(std::string_view text) {
  std::uint64_t bytes = 0;
  if (!accepts(kInvalid, [&] { bytes = parse_size(text); })) return;
  require(parse_size(cat(' ', fold(text), '\n')) == bytes, "case and outer spaces do not matter");
  require(parse_size(std::to_string(bytes)) == bytes, "a size in bytes reads as itself");
  if (bytes >= kMiB * kMiB * 1024) return;  // Larger units are printed, but not read.
  const auto exact = static_cast<double>(bytes);
  require(std::abs(static_cast<double>(parse_size(format_size(bytes))) - exact) <= exact / 100,
          "a printed size is within 1% of the size");
}

inline void check_address(std::string_view text) {
  Address address;
  const auto is_same = [&](const Address& again) {
    return again.host == address.host && again.port == address.port && again.more_ports == address.more_ports;
  };
  if (accepts(kInvalid, [&] { address = Address::of_peer(text); })) {
    require(!address.host.empty() && address.port != 0 && address.more_ports == 0, "a peer has one port");
    require(is_same(Address::of_peer(address.text())), "a peer's address reads as it prints");
    require(address.text() == printable(address.text(), 262), "an address is short and printable");
  }
  if (accepts(kInvalid, [&] { address = Address::of_self(text); })) {
    require(address.port + address.more_ports <= 65535, "a range holds only ports");
    require(is_same(Address::of_self(address.text())), "a node's own address reads as it prints");
  }
}

/// Lines of name=value.
inline void check_settings(std::string_view text) {
  Options options{.threads = 1, .streams = 1};
  while (!text.empty()) {
    const auto [line, rest] = halves(text, '\n');
    const auto setting = halves(line, '=');
    accepts(kInvalid, [&] { options.set(setting.first, setting.second); });
    text = rest;
  }
  if (!accepts(kInvalid, [&] { options = resolved(options); })) return;
  require(options.threads > 0 && options.streams > 0 && options.streams <= kMaxStreams, "counts are usable");
  require(options.receive_share >= 0 && options.receive_share <= 1, "a share is a share");
  for (const Seconds span : {options.peer_timeout, options.max_lease, options.delivery_ttl}) {
    require(to_duration(span, "a time") > Duration::zero(), "times are positive");
  }
  require(resolved(options).ranks == options.ranks, "ranks have their canonical form");
}

/// Each setting, as the error for an unknown one lists them, with a value of each kind.
inline Seeds settings() {
  const Outcome unknown = attempt([] { Options().set("?", ""); });
  std::string_view names = unknown ? unknown->what() : "";
  names.remove_prefix(names.rfind("are ") + 4);
  Seeds seeds;
  for (; !names.empty(); names = halves(names, ',').second) {
    for (const char* value : {"2", "off", "250ms", "25%", "auto", "cuda:1", "a:1, [::1]:2"}) {
      const std::string_view name = trim(halves(names, ',').first);
      if (!attempt([&] { Options().set(name, value); })) seeds.push_back(cat(name, '=', value, '\n'));
    }
  }
  return seeds;
}

inline void check_dtype(std::string_view text) {
  DType dtype;
  if (!accepts(kInvalid, [&] { dtype = DType::parse(text); })) return;
  require(dtype.size() > 0 && DType::parse(dtype.name()) == dtype, "a dtype reads as it prints");
}

inline void check_device(std::string_view text) {
  std::optional<int> device;
  if (!accepts(kInvalid, [&] { device = parse_device(text); }) || !device) return;
  require(*device >= kHost && parse_device(name_of_device(*device)) == device, "a device reads as it prints");
}

inline void check_quoting(std::string_view text) {
  const std::string shown = quote(text);
  require(shown.size() < 512, "a quotation is short");
  require(std::ranges::none_of(shown, [](unsigned char byte) { return byte < ' ' || byte == 0x7f; }),
          "a quotation has no control characters");
  require(fold(fold(text)) == fold(text), "folding twice changes nothing");
  if (const auto number = to_integer(text)) {
    require(text.ends_with(std::to_string(*number)), "an integer is its digits");
  }
}

inline void check_mapping(std::string_view line) {
  const auto region = host_mapping(line);
  if (!region) return;
  require(region->range.offset < region->range.end(), "a mapping is not empty, and does not wrap");
  require(line.find(" /dev/davinci") == std::string_view::npos, "an accelerator's memory is not the host's");
  const auto again = host_mapping(
      cat(std::hex, region->range.offset, '-', region->range.end(), region->writable ? " rw-p" : " r--p"));
  require(again && again->range.offset == region->range.offset && again->range.end() == region->range.end() &&
              again->writable == region->writable,
          "a mapping reads as it prints");
}

/// Two paths in sysfs, on a line each. Their lengths choose their NUMA nodes.
inline void check_places(std::string_view text) {
  const auto place = [](std::string_view path) {
    return verbs::Place{path, static_cast<int>(path.size() % 3) - 1};
  };
  const verbs::Place one = place(halves(text, '\n').first);
  const verbs::Place other = place(halves(text, '\n').second);
  const std::uint8_t apart = verbs::distance(one, other);
  require(apart <= 3 && apart == verbs::distance(other, one), "a distance is the same in both directions");
  require(verbs::distance(one, one) <= apart, "nothing is nearer to a device than itself");
}

}  // namespace text

inline const Parsers& text_parsers() {
  using text::Seeds;
  static const Parsers kAll = {
      {"size", text::check_size, [] { return Seeds{"256MiB", "2 GB", "1_000", "1.5g", "1e9", ".5Ti"}; }},
      {"address", text::check_address,
       [] {
         return Seeds{
             "10.0.0.5:7000", "tcp://[fe80::1%eth0]:7000/", "host.example:15000-17000", "::", "*:0", "80"};
       }},
      {"settings", text::check_settings, text::settings},
      {"dtype", text::check_dtype, [] { return Seeds{"torch.bfloat16", "float8_e4m3fn", " FP32 "}; }},
      {"device", text::check_device, [] { return Seeds{"cpu", "cuda", "CUDA: 7"}; }},
      {"quoting", text::check_quoting, [] { return Seeds{"0042", "a\x1b[0m\n", std::string(130, '\t')}; }},
      {"mapping", text::check_mapping,
       [] {
         return Seeds{"7f00-7f80 rw-p 00000000 00:00 0", "1000-2000 r--s 00000000 00:05 9 /dev/davinci0",
                      "ffffffffff600000-ffffffffff601000 r-xp 00000000 00:00 0 [vsyscall]"};
       }},
      {"places", text::check_places,
       [] { return Seeds{"/sys/pci0000:00/00:01.0/01:00.0/a/b\n/sys/pci0000:00/00:01.0/01:00.0/c/d/e"}; }},
  };
  return kAll;
}

}  // namespace towline::fuzz
