#include "node/report.h"

#include <charconv>
#include <type_traits>

#include "base/text.h"

namespace towline {
namespace {

template <class Number, class... Format>
std::string digits_of(Number number, Format... format) {
  std::array<char, 64> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), number, format...).ptr};
}

class JsonWriter {
 public:
  std::string take() { return std::move(out_); }

  template <class Value>
  void write(const Value& value) {
    if constexpr (std::is_same_v<Value, bool>) {
      out_ += value ? "true" : "false";
    } else if constexpr (std::is_arithmetic_v<Value>) {
      out_ += digits_of(value);
    } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
      write_text(value);
    } else {
      out_ += '{';
      members(value);
      close('}');
    }
  }

  template <class Element>
  void write(const std::vector<Element>& list) {
    out_ += '[';
    for (const Element& element : list) {
      write(element);
      out_ += ',';
    }
    close(']');
  }

 private:
  struct Peers {
    const std::vector<PeerStats>& all;
  };
  struct Buckets {
    const Durations& of;
  };

  void members(const Stats& stats) {
    member("version", stats.version);
    member("address", stats.address);
    member("address_setting", stats.address_setting);
    member("incarnation", stats.incarnation);
    member("uptime", stats.uptime);
    member("ranks", stats.ranks);
    member("open_to_anyone", stats.open_to_anyone);
    member("pool_device", stats.pool_device);
    member("pool_pinned", stats.pool_pinned);
    member("pool_bytes", stats.pool_bytes);
    member("pool_bytes_used", stats.pool_bytes_used);
    member("pool_largest_gap", stats.pool_largest_gap);
    member("pool_waiters", stats.pool_waiters);
    member("pool_holders", stats.pool_holders);
    member("groups", stats.groups);
    member("cache_items", stats.cache_items);
    member("cache_bytes", stats.cache_bytes);
    member("evictions", stats.evictions);
    member("cache_hits", stats.cache_hits);
    member("cache_misses", stats.cache_misses);
    member("store_reads", stats.store_reads);
    member("registered_bytes", stats.registered_bytes);
    member("offers", stats.offers);
    member("leases", stats.leases);
    member("waiting_readers", stats.waiting_readers);
    member("gets", stats.gets);
    member("pushes", stats.pushes);
    member("deliveries", stats.deliveries);
    member("takes", stats.takes);
    member("streams", stats.streams);
    member("bytes_relayed", stats.bytes_relayed);
    member("hops_bypassed", stats.hops_bypassed);
    member("pushes_failed", stats.pushes_failed);
    member("peers_dropped", stats.peers_dropped);
    member("sessions", stats.sessions);
    member("connections_rejected", stats.connections_rejected);
    member("connections_replaced", stats.connections_replaced);
    member("staging_bytes", stats.staging_bytes);
    member("bytes_received", stats.bytes_received);
    member("bytes_sent", stats.bytes_sent);
    member("bytes_by_route", stats.bytes_by_route);
    member("fallbacks", stats.fallbacks);
    member("bytes_verified", stats.bytes_verified);
    member("bytes_by_nic", stats.bytes_by_nic);
    member("rdma_reads_abandoned", stats.rdma_reads_abandoned);
    member("rdma_pairs_fenced", stats.rdma_pairs_fenced);
    member("rdma", stats.rdma);
    member("cuda", stats.cuda);
    member("rdma_problem", stats.rdma_problem);
    member("cuda_problem", stats.cuda_problem);
    member("nics", stats.nics);
    member("errors", stats.errors);
    member("durations", stats.durations);
    member("peers", Peers{stats.peers});
  }

  void members(const PeerStats& peer) {
    member("transport", peer.transport);
    member("reason", peer.reason);
    member("encrypted", peer.encrypted);
    member("incarnation", peer.incarnation);
    member("bytes_received", peer.bytes_received);
    member("bytes_sent", peer.bytes_sent);
    member("leases", peer.leases);
    member("bytes_leased", peer.bytes_leased);
  }

  void members(const HolderStats& holder) {
    member("use", holder.use);
    member("key", holder.key);
    member("bytes", holder.bytes);
    member("seconds", holder.seconds);
    member("group", holder.group);
  }

  void members(const GroupStats& group) {
    member("group", group.group);
    member("items", group.items);
    member("bytes", group.bytes);
    member("seconds", group.seconds);
  }

  void members(const FallbackStats& fallback) {
    member("bytes", fallback.bytes);
    member("detail", fallback.detail);
  }

  void members(const NicStats& nic) {
    member("name", nic.name);
    member("kind", nic.kind);
    member("gigabits", nic.gigabits);
    member("gid_index", nic.gid_index);
    member("gid", nic.gid);
  }

  void members(const Durations& durations) {
    member("seconds", durations.seconds);
    member("buckets", Buckets{durations});
  }

  // As Prometheus has them: each counts all up to its bound.
  void members(const Buckets& buckets) {
    std::uint64_t sum = 0;
    for (std::size_t at = 0; at < Durations::kBounds.size(); ++at)
      member(digits_of(Durations::kBounds.at(at), std::chars_format::fixed), sum += buckets.of.counts.at(at));
    member("+Inf", sum + buckets.of.counts.back());
  }

  void members(const Peers& peers) {
    for (const PeerStats& peer : peers.all) member(peer.address, peer);
  }

  template <class Value, class Order>
  void members(const std::map<std::string, Value, Order>& table) {
    for (const auto& [name, value] : table) member(name, value);
  }

  template <class Value>
  void member(std::string_view name, const Value& value) {
    write_text(name);
    out_ += ':';
    write(value);
    out_ += ',';
  }

  void write_text(std::string_view text) {
    out_ += '"';
    for (const char character : printable(text, text.size())) {
      if (character == '"' || character == '\\') out_ += '\\';
      out_ += character;
    }
    out_ += '"';
  }

  void close(char bracket) {
    if (out_.back() == ',') out_.pop_back();
    out_ += bracket;
  }

  std::string out_;
};

}  // namespace

std::string to_json(const Stats& stats) {
  JsonWriter writer;
  writer.write(stats);
  return writer.take();
}

}  // namespace towline
