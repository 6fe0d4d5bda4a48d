#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/crypto.h"
#include "transport/verbs/ibverbs.h"

namespace towline::verbs {
namespace {

constexpr std::size_t kDepth = QueuePair::kChainReads * QueuePair::kChains;
// A packet is given up after 7 tries. Some take 7 retries as "for ever".
constexpr std::uint8_t kRetries = 6;
constexpr std::uint32_t kPacketNumbers = 1U << 24U;

std::uint32_t bytes_of(ibv_mtu mtu) { return 128U << static_cast<unsigned>(mtu); }

class VerbsPair final : public QueuePair {
 public:
  VerbsPair(Outlet outlet, Nic::Role role, int reads)
      : outlet_(std::move(outlet)), is_reader_(role == Nic::Role::kReader) {
    ibv_qp_init_attr wanted{};
    wanted.send_cq = wanted.recv_cq = outlet_.completions.get();
    wanted.cap = {static_cast<std::uint32_t>(is_reader_ ? kDepth : 1), 1, 1, 1, 0};
    // With sq_sig_all, mlx5 would have the CPU copy small READs out of the completion, even to a GPU.
    wanted.sq_sig_all = 0;
    wanted.qp_type = IBV_QPT_RC;
    pair_ = ibverbs().create_qp(outlet_.domain.get(), &wanted);
    if (pair_ == nullptr) fail_to_allocate("cannot create a queue pair");

    // A random first packet keeps stragglers of an earlier pair with this number from being taken.
    end_ = {.gid = outlet_.gid,
            .lid = outlet_.port.lid,
            .number = pair_->qp_num,
            .first_packet = static_cast<std::uint32_t>(random_id() % kPacketNumbers),
            .mtu = bytes_of(outlet_.port.active_mtu),
            .reads = static_cast<std::uint8_t>(std::clamp(reads, 1, 128))};
    ask_vendor_options();
  }
  VerbsPair(const VerbsPair&) = delete;
  VerbsPair& operator=(const VerbsPair&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): `ibverbs` throws only before the library has loaded.
  ~VerbsPair() override { VerbsPair::fence(); }

  const wire::QueueEnd& end() const override { return end_; }

  void connect(const wire::QueueEnd& other) override {
    if (!std::has_single_bit(other.mtu) || other.mtu < 256 || other.reads == 0) {
      malformed("the peer's queue pair is malformed");
    }
    const std::uint8_t reads = std::min(end_.reads, other.reads);
    ibv_qp_attr state{};
    state.qp_state = IBV_QPS_INIT;
    state.port_num = outlet_.number;
    state.pkey_index = outlet_.pkey_index;
    state.qp_access_flags = is_reader_ ? 0 : IBV_ACCESS_REMOTE_READ;
    change(state, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);

    // The source accepts what it can of the reader's options, and the reader then takes those.
    ibv_ece theirs{other.vendor, other.vendor_options, 0};
    const bool agrees =
        other.vendor != 0 && other.vendor == end_.vendor && ibverbs().set_ece(pair_, &theirs) == 0;

    state.qp_state = IBV_QPS_RTR;
    state.ah_attr = way_to(other);
    state.path_mtu = static_cast<ibv_mtu>(std::countr_zero(std::min(end_.mtu, other.mtu) / 128));
    state.dest_qp_num = other.number;
    state.rq_psn = other.first_packet % kPacketNumbers;
    state.max_dest_rd_atomic = is_reader_ ? 1 : reads;
    state.min_rnr_timer = 12;
    change(state, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                      IBV_QP_MIN_RNR_TIMER);

    state.qp_state = IBV_QPS_RTS;
    state.sq_psn = end_.first_packet;
    state.timeout = outlet_.ack_timeout;
    state.retry_cnt = kRetries;
    state.max_rd_atomic = is_reader_ ? reads : 1;
    change(state,
           IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    end_.vendor = end_.vendor_options = 0;
    if (agrees) ask_vendor_options();
  }

  // A pair finishes its READs in order, so only the last of a chain need report its success.
  void post(std::span<const Read> chain, std::uint64_t tag) override {
    std::array<ibv_sge, kChainReads> pieces;
    for (std::size_t at = 0; at < chain.size(); ++at) {
      const Read& read = chain[at];
      const bool is_last = at + 1 == chain.size();
      pieces[at] = {read.to, static_cast<std::uint32_t>(read.length),
                    static_cast<std::uint32_t>(read.to_key)};
      ibv_send_wr& request = requests_[at];
      request.wr_id = tag;
      request.next = is_last ? nullptr : &requests_[at + 1];
      request.sg_list = &pieces[at];
      request.num_sge = 1;
      request.opcode = IBV_WR_RDMA_READ;
      request.send_flags = is_last ? IBV_SEND_SIGNALED : 0;
      request.wr.rdma = {read.from, static_cast<std::uint32_t>(read.from_key)};
    }
    ibv_send_wr* refused = nullptr;
    if (const int failure = ibv_post_send(pair_, requests_.data(), &refused))
      fail_errno(Code::kUnavailable, "cannot post a READ", std::abs(failure));
  }

  void halt() override {
    ibv_qp_attr state{};
    state.qp_state = IBV_QPS_ERR;
    ibverbs().modify_qp(pair_, &state, IBV_QP_STATE);
  }

  // The error state only starts the flush. It is the destruction that the kernel waits out.
  bool fence() override {
    if (pair_ == nullptr || generation_ != fork_generation()) return true;
    VerbsPair::halt();
    // EIO: the device has been removed or reset, and the kernel has destroyed all that it had.
    if (const int failure = ibverbs().destroy_qp(pair_); failure != 0 && failure != EIO) return false;
    pair_ = nullptr;
    return true;
  }

 private:
  void ask_vendor_options() {
    ibv_ece own{};
    if (ibverbs().query_ece(pair_, &own) == 0)
      std::tie(end_.vendor, end_.vendor_options) = std::pair(own.vendor_id, own.options);
  }

  // RoCE always has the global header. InfiniBand needs it between subnets, and on some virtual ports. Where
  // routers join subnets, a GID's fifth and sixth bytes are the LID by which others reach its port, and the
  // next two name its subnet.
  ibv_ah_attr way_to(const wire::QueueEnd& other) const {
    ibv_ah_attr way{};
    way.dlid = other.lid;
    way.sl = outlet_.service_level;
    way.port_num = outlet_.number;
    const auto same_bytes = [&](std::size_t first, std::size_t end) {
      return std::equal(&other.gid.at(first), &other.gid.at(end), &outlet_.gid.at(first));
    };
    if (outlet_.port.link_layer != IBV_LINK_LAYER_ETHERNET) {
      const bool same_subnet = same_bytes(0, 4) && same_bytes(6, 8);
      if (same_subnet && (outlet_.port.flags & IBV_QPF_GRH_REQUIRED) == 0) return way;
      const auto routable = static_cast<std::uint16_t>(other.gid[4] << 8U | other.gid[5]);
      if (!same_subnet && routable != 0) way.dlid = routable;
    }
    way.is_global = 1;
    std::memcpy(way.grh.dgid.raw, other.gid.data(), other.gid.size());
    way.grh.sgid_index = outlet_.gid_index;
    way.grh.hop_limit = 255;
    way.grh.traffic_class = outlet_.traffic_class;
    return way;
  }

  void change(ibv_qp_attr& state, int mask) const {
    if (const int failure = ibverbs().modify_qp(pair_, &state, mask | IBV_QP_STATE)) {
      fail(
          Code::kUnavailable, Reason::kDevice, "cannot connect a queue pair: ", errno_text(failure),
          hint(failure == ENODEV ? "the GID may belong to another network namespace, so check gid_index"
                                 : "check that this NIC has a route to the other, and the same kind of GID"));
    }
  }

  const unsigned generation_ = fork_generation();
  Outlet outlet_;
  bool is_reader_;
  ibv_qp* pair_ = nullptr;
  wire::QueueEnd end_;
  std::array<ibv_send_wr, kChainReads> requests_{};
};

}  // namespace

std::unique_ptr<QueuePair> create_pair(Outlet outlet, Nic::Role role, int reads) {
  return std::make_unique<VerbsPair>(std::move(outlet), role, reads);
}

}  // namespace towline::verbs
