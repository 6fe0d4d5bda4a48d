#include "base/address.h"

#include <arpa/inet.h>

#include <array>

#include "base/error.h"

namespace towline {
namespace {

[[noreturn]] void reject(std::string_view text, std::string_view why) {
  fail(Code::kInvalidArgument, quote(text), " is not an address: ", why,
       hint("write host:port, as in 10.0.0.5:7000 or [::1]:7000"));
}

bool is_ipv6(const std::string& host) {
  in6_addr parsed{};
  return ::inet_pton(AF_INET6, host.substr(0, host.find('%')).c_str(), &parsed) == 1;
}

bool is_host(const std::string& host) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789.-_:%";
  if (host.size() > 253 || host.find_first_not_of(kLetters) != std::string::npos) return false;
  if (host.find(':') != std::string::npos) return is_ipv6(host);
  in_addr parsed{};
  const bool numeric = host.find_first_not_of("0123456789.") == std::string::npos;
  return !numeric || ::inet_pton(AF_INET, host.c_str(), &parsed) == 1;
}

std::uint16_t port_of(std::string_view digits, std::string_view text) {
  const auto port = to_integer(trim(digits));
  if (!port || *port > 65535) reject(text, "the port must be a number up to 65535");
  return static_cast<std::uint16_t>(*port);
}

Address split(std::string_view text, bool needs_port) {
  std::string rest = fold(text);
  if (rest.starts_with("tcp://")) rest.erase(0, 6);
  if (rest.find("://") != std::string::npos) reject(text, "the only scheme is tcp://");
  if (rest.ends_with('/')) rest.pop_back();

  Address address{.host = rest};
  const auto colon = rest.rfind(':');
  if (colon != std::string::npos && !rest.ends_with(']') && (needs_port || !is_ipv6(rest))) {
    const std::string_view ports = std::string_view(rest).substr(colon + 1);
    const auto dash = needs_port ? std::string_view::npos : ports.find('-');
    const std::uint16_t first = port_of(ports.substr(0, dash), text);
    const std::uint16_t last = dash == std::string_view::npos ? first : port_of(ports.substr(dash + 1), text);
    if (last < first || (first == 0 && last != 0)) reject(text, "a range of ports must rise, from 1 or more");
    address = {std::string(trim(std::string_view(rest).substr(0, colon))), first,
               static_cast<std::uint16_t>(last - first)};
  }
  if (address.host.starts_with('[') && address.host.ends_with(']')) {
    address.host = address.host.substr(1, address.host.size() - 2);
  }
  return address;
}

}  // namespace

Address Address::of_peer(std::string_view text) {
  Address address = split(text, true);
  if (address.port == 0) reject(text, "it has no port");
  if (!is_host(address.host)) reject(text, "the host is neither a name nor an IP address");
  return address;
}

std::string Address::canonical(std::string_view text) {
  // Without a destructor, so that a call from another one at the thread's end finds it whole.
  thread_local std::array<char, 64> last{};
  if (!text.empty() && text == last.data()) return std::string(text);
  std::string known = of_peer(text).text();
  if (known.size() < last.size()) last.at(known.copy(last.data(), known.size())) = '\0';
  return known;
}

Address Address::of_self(std::string_view text) {
  if (trim(text).empty()) reject(text, "it is empty");
  Address address = to_integer(trim(text)) ? split(cat("127.0.0.1:", text), true) : split(text, false);
  if (address.host.empty() || address.host == "*" || address.host == "auto") address.host = "0.0.0.0";
  if (!is_host(address.host)) reject(text, "the host is neither a name nor an IP address");
  return address;
}

std::string Address::text() const {
  return (host.find(':') == std::string::npos ? host : '[' + host + ']') + ':' + std::to_string(port) +
         (more_ports == 0 ? "" : cat('-', port + more_ports));
}

}  // namespace towline
