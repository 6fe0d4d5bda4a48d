#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/backoff.h"
#include "base/crypto.h"
#include "transport/rdma/verbs.h"

namespace towline::rdma {
namespace {

constexpr std::size_t kDepth = QueuePair::kChain * QueuePair::kChains;
// A packet is given up after 7 tries of 4.096 microseconds times 2^16: about 2 s. Some take 7 retries as
// "for ever".
constexpr std::uint8_t kAckTimeout = 16;
constexpr std::uint8_t kRetries = 6;
constexpr std::uint32_t kPacketNumbers = 1U << 24U;
constexpr std::uint64_t kEndOfChain = 1;
constexpr Duration kFlushTimeout = std::chrono::milliseconds(20);

std::uint32_t bytes_of(ibv_mtu mtu) { return 128U << static_cast<unsigned>(mtu); }

class VerbsPair final : public QueuePair {
 public:
  VerbsPair(Outlet outlet, Nic::Role role, int reads)
      : outlet_(std::move(outlet)), is_reader_(role == Nic::Role::kReader) {
    // A pair that fails reports every request, signalled or not, so the queue has room for all.
    const std::size_t depth = is_reader_ ? kDepth : 1;
    ibv_cq* queue = verbs().create_cq(outlet_.domain->context, static_cast<int>(depth), nullptr, nullptr, 0);
    if (queue == nullptr) fail_to_allocate("cannot create a completion queue");
    completions_ = owned(queue, verbs().destroy_cq, outlet_.domain);

    ibv_qp_init_attr wanted{};
    wanted.send_cq = wanted.recv_cq = queue;
    wanted.cap = {static_cast<std::uint32_t>(depth), 1, 1, 1, 0};
    // With sq_sig_all, mlx5 would have the CPU copy small READs out of the completion, even to a GPU.
    wanted.sq_sig_all = 0;
    wanted.qp_type = IBV_QPT_RC;
    pair_ = verbs().create_qp(outlet_.domain.get(), &wanted);
    if (pair_ == nullptr) fail_to_allocate("cannot create a queue pair");

    // A random first packet keeps stragglers of an earlier pair with this number from being taken.
    end_ = {.gid = outlet_.gid,
            .lid = outlet_.port.lid,
            .number = pair_->qp_num,
            .first_packet = static_cast<std::uint32_t>(random_id() % kPacketNumbers),
            .mtu = bytes_of(outlet_.port.active_mtu),
            .reads = static_cast<std::uint8_t>(std::clamp(reads, 1, 128))};
    if (is_reader_) prepare_requests();
  }
  VerbsPair(const VerbsPair&) = delete;
  VerbsPair& operator=(const VerbsPair&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): `verbs` throws only before the library has loaded.
  ~VerbsPair() override { VerbsPair::fence(); }

  const wire::QueueEnd& end() const override { return end_; }

  void connect(const wire::QueueEnd& other) override {
    if (!std::has_single_bit(other.mtu) || other.mtu < 256 || other.reads == 0) {
      fail(Code::kRefused, "the peer's queue pair is malformed");
    }
    const std::uint8_t reads = std::min(end_.reads, other.reads);
    ibv_qp_attr state{};
    state.qp_state = IBV_QPS_INIT;
    state.port_num = outlet_.number;
    state.qp_access_flags = is_reader_ ? 0 : IBV_ACCESS_REMOTE_READ;
    change(state, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);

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
    state.timeout = kAckTimeout;
    state.retry_cnt = kRetries;
    state.max_rd_atomic = is_reader_ ? reads : 1;
    change(state,
           IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  void post(std::span<const Read> chain) override {
    for (std::size_t at = 0; at < chain.size(); ++at) {
      const Read& read = chain[at];
      pieces_[at] = {read.to, read.length, read.to_key};
      requests_[at].wr.rdma = {read.from, read.from_key};
    }
    ibv_send_wr& last = requests_[chain.size() - 1];
    ibv_send_wr* const following = std::exchange(last.next, nullptr);
    last.send_flags = IBV_SEND_SIGNALED;
    last.wr_id = kEndOfChain;
    ibv_send_wr* refused = nullptr;
    const int failure = ibv_post_send(pair_, requests_.data(), &refused);
    last.send_flags = 0;
    last.wr_id = 0;
    last.next = following;

    if (failure != 0) fail_errno(Code::kUnavailable, "cannot post a READ", std::abs(failure));
    ++unfinished_;
  }

  std::size_t poll() override {
    std::array<ibv_wc, kChains> reports;
    const int count = ibv_poll_cq(completions_.get(), reports.size(), reports.data());
    if (count < 0) fail(Code::kUnavailable, "cannot poll the completion queue");
    const auto reported = std::span(reports).first(static_cast<std::size_t>(count));
    for (const ibv_wc& report : reported) {
      unfinished_ -= report.wr_id == kEndOfChain ? 1 : 0;
    }
    for (const ibv_wc& report : reported) {
      if (report.status != IBV_WC_SUCCESS) {
        fail(Code::kUnavailable, "a READ failed: ", verbs().wc_status_str(report.status),
             report.status == IBV_WC_RETRY_EXC_ERR
                 ? "; check that the two NICs reach each other, with the same MTU and kind of GID"
                 : "");
      }
    }
    return reported.size();
  }

  void halt() override {
    ibv_qp_attr state{};
    state.qp_state = IBV_QPS_ERR;
    verbs().modify_qp(pair_, &state, IBV_QP_STATE);
  }

  // The error state only starts the flush. It is the destruction that the kernel waits out.
  bool fence() override {
    if (pair_ == nullptr || generation_ != fork_generation()) return true;
    if (unfinished_ > 0) flush();
    // EIO: the device has been removed or reset, and the kernel has destroyed all that it had.
    if (const int failure = verbs().destroy_qp(pair_); failure != 0 && failure != EIO) return false;
    pair_ = nullptr;
    return true;
  }

 private:
  void prepare_requests() {
    pieces_.resize(kChain);
    requests_.resize(kChain);
    for (std::size_t at = 0; at < kChain; ++at) {
      requests_[at].next = at + 1 < kChain ? &requests_[at + 1] : nullptr;
      requests_[at].sg_list = &pieces_[at];
      requests_[at].num_sge = 1;
      requests_[at].opcode = IBV_WR_RDMA_READ;
    }
  }

  // RoCE always has the global header. InfiniBand needs it between subnets, and on some virtual ports.
  ibv_ah_attr way_to(const wire::QueueEnd& other) const {
    ibv_ah_attr way{};
    way.dlid = other.lid;
    way.sl = outlet_.service_level;
    way.port_num = outlet_.number;
    const bool same_subnet = std::equal(other.gid.begin(), other.gid.begin() + 8, outlet_.gid.begin());
    if (outlet_.port.link_layer != IBV_LINK_LAYER_ETHERNET && same_subnet &&
        (outlet_.port.flags & IBV_QPF_GRH_REQUIRED) == 0) {
      return way;
    }
    way.is_global = 1;
    std::memcpy(way.grh.dgid.raw, other.gid.data(), other.gid.size());
    way.grh.sgid_index = outlet_.gid_index;
    way.grh.hop_limit = 255;
    way.grh.traffic_class = outlet_.traffic_class;
    return way;
  }

  void change(ibv_qp_attr& state, int mask) const {
    if (const int failure = verbs().modify_qp(pair_, &state, mask | IBV_QP_STATE)) {
      fail(Code::kUnavailable, "cannot connect a queue pair: ", errno_text(failure),
           failure == ENODEV ? "; the GID may belong to another network namespace, so check gid_index"
                             : "; check that this NIC has a route to the other, and the same kind of GID");
    }
  }

  void flush() {
    VerbsPair::halt();

    const Time deadline = Clock::now() + kFlushTimeout;
    ibv_wc report{};
    for (Backoff backoff; unfinished_ > 0 && Clock::now() < deadline;) {
      if (ibv_poll_cq(completions_.get(), 1, &report) <= 0) {
        backoff.pause();
      } else if (report.wr_id == kEndOfChain) {
        --unfinished_;
      }
    }
  }

  const unsigned generation_ = fork_generation();
  Outlet outlet_;
  bool is_reader_;
  std::shared_ptr<ibv_cq> completions_;
  ibv_qp* pair_ = nullptr;
  wire::QueueEnd end_;
  std::vector<ibv_send_wr> requests_;
  std::vector<ibv_sge> pieces_;
  std::size_t unfinished_ = 0;
};

}  // namespace

std::unique_ptr<QueuePair> create_pair(Outlet outlet, Nic::Role role, int reads) {
  return std::make_unique<VerbsPair>(std::move(outlet), role, reads);
}

}  // namespace towline::rdma
