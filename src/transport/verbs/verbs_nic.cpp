#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/fd.h"
#include "transport/verbs/ibverbs.h"

namespace towline::verbs {
namespace {

constexpr std::size_t kIpv4Start = 12;
constexpr wire::Gid kIpv4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF};

// The addresses of this network namespace, as GIDs. A port's table also has those of the host and of other
// pods.
std::vector<wire::Gid> own_addresses() {
  std::vector<wire::Gid> own;
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return own;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if (family == AF_INET) {
      std::memcpy(&own.emplace_back(kIpv4Prefix)[kIpv4Start],
                  &reinterpret_cast<sockaddr_in*>(entry->ifa_addr)->sin_addr, sizeof(in_addr));
    } else if (family == AF_INET6) {
      std::memcpy(own.emplace_back().data(), &reinterpret_cast<sockaddr_in6*>(entry->ifa_addr)->sin6_addr,
                  sizeof(in6_addr));
    }
  }
  return own;
}

// RoCE v2 can be routed, and an IPv4 address is what most fabrics are set up for. A link-local address exists
// on every interface, used or not. On InfiniBand, one with a routable LID serves every subnet.
constexpr int kBestMerit = 15;
int merit_of(const ibv_gid_entry& entry, const std::vector<wire::Gid>& own) {
  if (entry.gid_type == IBV_GID_TYPE_IB)
    return kBestMerit - (entry.gid.raw[4] == 0 && entry.gid.raw[5] == 0 ? 1 : 0);
  const auto gid = std::to_array(entry.gid.raw);
  const bool is_ipv4 = std::equal(gid.begin(), gid.begin() + kIpv4Start, kIpv4Prefix.begin());
  const bool is_link_local = is_ipv4 ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xFE && gid[1] == 0x80;
  return (std::ranges::find(own, gid) != own.end() && !is_link_local ? 8 : 0) + (is_link_local ? 0 : 4) +
         (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 0) + (is_ipv4 ? 1 : 0);
}

// Both fields have one bit set, whose place picks the number.
unsigned gigabits_of(const ibv_port_attr& port) {
  constexpr std::array<unsigned, 9> kLanes{1, 4, 8, 12, 2, 0, 0, 0, 0};
  constexpr std::array<unsigned, 9> kEach{2, 5, 10, 10, 14, 25, 50, 100, 0};
  return kLanes.at(std::countr_zero(port.active_width)) * kEach.at(std::countr_zero(port.active_speed));
}

std::string text_of(const wire::Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
  return text.data();
}

Outcome failure_of(ibv_wc_status status) {
  if (status == IBV_WC_SUCCESS) return std::nullopt;
  Error failure =
      make_error(Code::kUnavailable, Reason::kDevice, "a READ failed: ", ibverbs().wc_status_str(status));
  if (status != IBV_WC_RETRY_EXC_ERR) return failure;
  return make_error(Code::kUnavailable, failure,
                    hint("check that the two NICs reach each other, with the same MTU and kind of GID"));
}

class VerbsNic final : public Nic {
 public:
  VerbsNic(std::shared_ptr<ibv_pd> domain, const ibv_device_attr& device, std::uint8_t number,
           std::string name, const Options& options)
      : port_{std::move(name)},
        fixed_{.domain = std::move(domain),
               .number = number,
               .traffic_class = static_cast<std::uint8_t>(options.traffic_class),
               .service_level = static_cast<std::uint8_t>(options.service_level),
               .ack_timeout = static_cast<std::uint8_t>(options.ack_timeout),
               .pkey_index = static_cast<std::uint16_t>(options.pkey_index)},
        gid_index_(options.gid_index),
        reads_as_reader_(device.max_qp_init_rd_atom),
        reads_as_source_(device.max_qp_rd_atom) {
    const Outlet outlet = look();
    port_.is_ethernet = outlet.port.link_layer == IBV_LINK_LAYER_ETHERNET;
    port_.gid = outlet.gid;
    const char* roce = outlet.is_roce_v2 ? "RoCE v2" : "RoCE v1";
    facts_ = {port_.name, port_.is_ethernet ? roce : "InfiniBand", gigabits_of(outlet.port), outlet.gid_index,
              text_of(outlet.gid)};
    if (options.pkey_index > 0 && options.pkey_index >= outlet.port.pkey_tbl_len) {
      fail(Code::kUnavailable, port_.name, " has ", outlet.port.pkey_tbl_len,
           " partition key(s), so pkey_index ", options.pkey_index, " is none of them");
    }
    create_queue(kMostReads);
  }

  const wire::Port& port() const override { return port_; }
  const NicStats& facts() const override { return facts_; }
  std::string location() const override { return cat(context()->device->ibdev_path, "/device"); }

  // Relaxed ordering is a hint that older kernels drop. It is safe, as only completions are waited for.
  Registration register_memory(Range addresses, Rights rights, const Fd& dma_buf) override {
    const int flags = IBV_ACCESS_RELAXED_ORDERING | (rights.lend ? IBV_ACCESS_REMOTE_READ : 0) |
                      (rights.fill ? IBV_ACCESS_LOCAL_WRITE : 0);
    const auto [start, length] = addresses;
    ibv_pd* domain = fixed_.domain.get();
    ibv_mr* region = dma_buf ? ibverbs().reg_dmabuf_mr(domain, 0, length, start, dma_buf.get(), flags)
                             : ibverbs().reg_mr(domain, reinterpret_cast<void*>(start), length, start, flags);
    if (const int number = errno; region == nullptr)
      fail_to_allocate(cat(port_.name, " cannot register ", format_size(length)), number);
    return {region->lkey, region->rkey, owned(region, ibverbs().dereg_mr, fixed_.domain)};
  }

  std::unique_ptr<QueuePair> create_pair(Role role) override {
    return verbs::create_pair(look(), role, role == Role::kReader ? reads_as_reader_ : reads_as_source_);
  }

  // A queue that cannot be polled reports nothing, and its rails are given up for their silence.
  std::vector<Completion> poll() override {
    std::vector<Completion> all;
    std::array<ibv_wc, 32> reports;
    for (int count = reports.size(); count == std::ssize(reports);) {
      count = ibv_poll_cq(fixed_.completions.get(), reports.size(), reports.data());
      for (int at = 0; at < count; ++at)
        all.push_back({reports.at(at).wr_id, failure_of(reports.at(at).status)});
    }
    return all;
  }

  std::unique_ptr<Nic> with_own_queue() const override {
    auto twin = std::make_unique<VerbsNic>(*this);
    twin->create_queue(QueuePair::kChains * QueuePair::kChainReads);
    return twin;
  }

 private:
  // A pair that fails reports every READ, signalled or not, so the queue has room for all.
  void create_queue(std::size_t reads) {
    ibv_cq* queue = ibverbs().create_cq(context(), static_cast<int>(reads), nullptr, nullptr, 0);
    if (const int failure = errno; queue == nullptr)
      fail_to_allocate(cat(port_.name, " cannot create a completion queue"), failure);
    fixed_.completions = owned(queue, ibverbs().destroy_cq, fixed_.domain);
  }

  ibv_context* context() const { return fixed_.domain->context; }

  Outlet look() const {
    Outlet outlet = fixed_;
    // The library's own symbol fills in the older, shorter form of the structure, which has all that is used.
    const int failure = ibverbs().query_port(context(), outlet.number,
                                             reinterpret_cast<_compat_ibv_port_attr*>(&outlet.port));
    if (failure != 0) fail_errno(Code::kUnavailable, cat("cannot query ", port_.name), failure);
    if (outlet.port.state != IBV_PORT_ACTIVE) {
      fail(Code::kUnavailable, "the port of ", port_.name, " is down",
           hint("check its cable, its interface (ip link) or the subnet manager"));
    }
    choose_gid(outlet);
    return outlet;
  }

  void choose_gid(Outlet& outlet) const {
    std::optional<ibv_gid_entry> chosen;
    const std::vector<wire::Gid> own = own_addresses();
    std::string valid;
    // A connection names its GID in one byte.
    for (int index = 0; index < std::min(outlet.port.gid_tbl_len, 256); ++index) {
      ibv_gid_entry entry{};
      const auto at = static_cast<std::uint32_t>(index);
      if (ibverbs().query_gid(context(), outlet.number, at, &entry, 0, sizeof entry) != 0) continue;
      add_to_list(valid, std::to_string(index));
      if (gid_index_ ? *gid_index_ == at : !chosen || merit_of(entry, own) > merit_of(*chosen, own))
        chosen = entry;
      // Each query is a call to the kernel, and the best is usually among the first.
      if (chosen && (gid_index_ || merit_of(*chosen, own) == kBestMerit)) break;
    }
    if (valid.empty()) {
      fail(Code::kUnavailable, port_.name, " has no GID",
           hint("give its interface an IP address in this network namespace"));
    }
    if (!chosen) {
      fail(Code::kUnavailable, port_.name, " has no GID at gid_index ", gid_index_.value_or(0), ", only at ",
           valid, hint("leave gid_index out, and Towline chooses"));
    }
    outlet.gid_index = static_cast<std::uint8_t>(chosen->gid_index);
    outlet.is_roce_v2 = chosen->gid_type == IBV_GID_TYPE_ROCE_V2;
    std::memcpy(outlet.gid.data(), chosen->gid.raw, outlet.gid.size());
  }

  wire::Port port_;
  NicStats facts_;
  Outlet fixed_;
  std::optional<unsigned> gid_index_;
  int reads_as_reader_;
  int reads_as_source_;
};

}  // namespace

std::shared_ptr<Nic> open_port(std::shared_ptr<ibv_pd> domain, const ibv_device_attr& device,
                               std::uint8_t number, std::string name, const Options& options) {
  return std::make_shared<VerbsNic>(std::move(domain), device, number, std::move(name), options);
}

}  // namespace towline::verbs
