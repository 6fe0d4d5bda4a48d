// A provider with one NIC, on which every READ finishes as it is posted. It counts what it is asked to move,
// and moves only words: those are the probes and the lease checks, of a source in the same process. The CUDA
// tests have it move everything, and use it for what Soft-RoCE lacks: dma-buf, a full BAR and a reset.
#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <deque>

namespace {

struct Queue : ibv_cq {
  std::deque<std::uint64_t> finished;
};

std::atomic<std::uint64_t> reads = 0;
std::atomic<std::uint64_t> bytes = 0;
std::atomic<std::uint64_t> doorbells = 0;
std::atomic<std::uint64_t> signalled = 0;
std::atomic<std::uint64_t> dma_buf_bytes = 0;
std::atomic<std::uint64_t> refusals = 0;
std::atomic<std::uint64_t> wrong_keys = 0;
std::atomic<std::uint32_t> domains = 0;
std::atomic<bool> moves_everything = false;
std::atomic<bool> holds_reports = false;
std::atomic<int> device_file = -1;
std::atomic<std::uint64_t> longest_registration = ~std::uint64_t{0};
// It counts the resets that have yet to be reported.
const int resets = ::eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);

// A domain's number is its keys, and the number of its queue pairs.
ibv_mr* registration_of(const ibv_pd* domain, std::size_t length) {
  if (length <= longest_registration)
    return new ibv_mr{nullptr, nullptr, nullptr, 0, 0, domain->handle, domain->handle};
  ++refusals;
  errno = ENOMEM;
  return nullptr;
}

int post(ibv_qp* pair, ibv_send_wr* request, ibv_send_wr** /*refused*/) {
  std::deque<std::uint64_t>& finished = static_cast<Queue*>(pair->send_cq)->finished;
  const std::size_t before = finished.size();
  std::uint64_t count = 0;
  std::uint64_t length = 0;
  for (; request != nullptr; request = request->next) {
    if ((request->send_flags & IBV_SEND_SIGNALED) != 0) finished.push_back(request->wr_id);
    const ibv_sge& piece = *request->sg_list;
    if (piece.lkey != pair->qp_num || request->wr.rdma.rkey != pair->handle) ++wrong_keys;
    const bool is_word = piece.length == sizeof(std::uint64_t) && !moves_everything;
    if (is_word || moves_everything) {
      std::memcpy(reinterpret_cast<void*>(piece.addr), reinterpret_cast<void*>(request->wr.rdma.remote_addr),
                  piece.length);
    }
    if (is_word) return 0;
    ++count;
    length += piece.length;
  }
  reads += count;
  bytes += length;
  signalled += finished.size() - before;
  ++doorbells;
  return 0;
}

int poll(ibv_cq* queue, int most, ibv_wc* reports) {
  std::deque<std::uint64_t>& finished = static_cast<Queue*>(queue)->finished;
  int count = 0;
  for (; count < most && !holds_reports && !finished.empty(); finished.pop_front()) {
    reports[count] = {};
    reports[count++].wr_id = finished.front();
  }
  return count;
}

template <class Object>
int destroy(Object* object) {
  delete object;
  return 0;
}

}  // namespace

#undef ibv_query_port

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
extern "C" {

void idle_verbs_take_counts(std::uint64_t* counts) {
  for (auto* count : {&reads, &bytes, &doorbells, &signalled}) *counts++ = count->exchange(0);
}

ibv_device** ibv_get_device_list(int* count) {
  static ibv_device device{};
  static std::array<ibv_device*, 2> list{&device, nullptr};
  *count = 1;
  return list.data();
}

ibv_context* ibv_open_device(ibv_device* device) {
  auto* context = new ibv_context{};
  context->device = device;
  context->cmd_fd = device_file = ::dup(resets);
  context->async_fd = ::dup(resets);
  context->ops.post_send = post;
  context->ops.poll_cq = poll;
  return context;
}

int ibv_query_device(ibv_context*, ibv_device_attr* limits) {
  limits->phys_port_cnt = 1;
  limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = 16;
  return 0;
}

int ibv_query_port(ibv_context*, std::uint8_t, _compat_ibv_port_attr* answer) {
  auto* port = reinterpret_cast<ibv_port_attr*>(answer);
  port->state = IBV_PORT_ACTIVE;
  port->active_mtu = IBV_MTU_4096;
  port->gid_tbl_len = 1;
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int, void*, ibv_comp_channel*, int) {
  auto* queue = new Queue{};
  queue->context = context;
  return queue;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  auto* pair = new ibv_qp{};
  pair->context = domain->context;
  pair->qp_num = domain->handle;
  pair->send_cq = wanted->send_cq;
  return pair;
}

std::uint64_t idle_verbs_dma_buf_bytes() { return dma_buf_bytes; }
std::uint64_t idle_verbs_refusals() { return refusals; }
std::uint64_t idle_verbs_wrong_keys() { return wrong_keys; }
void idle_verbs_move_everything() { moves_everything = true; }
void idle_verbs_refuse_above(std::uint32_t length) { longest_registration = length; }
void idle_verbs_hold_reports(int holds) { holds_reports = holds != 0; }
int idle_verbs_device_file() { return device_file; }
void idle_verbs_reset() { ::eventfd_write(resets, 1); }

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  eventfd_t one = 0;
  event->event_type = IBV_EVENT_DEVICE_FATAL;
  return ::eventfd_read(context->async_fd, &one);
}

int ibv_close_device(ibv_context* context) {
  ::close(context->cmd_fd);
  ::close(context->async_fd);
  return destroy(context);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, std::uint64_t offset, std::size_t length, std::uint64_t address,
                          int file, int) {
  struct stat status{};
  errno = EINVAL;
  if (::fstat(file, &status) != 0 || offset + length > static_cast<std::uint64_t>(status.st_size) ||
      (address - offset) % 4096 != 0)
    return nullptr;
  dma_buf_bytes += length;
  return registration_of(domain, length);
}

void ibv_free_device_list(ibv_device**) {}
const char* ibv_get_device_name(ibv_device*) { return "idle0"; }
const char* ibv_wc_status_str(ibv_wc_status) { return "success"; }
int _ibv_query_gid_ex(ibv_context*, std::uint32_t, std::uint32_t, ibv_gid_entry*, std::uint32_t,
                      std::size_t) {
  return 0;
}
ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, ++domains}; }
ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void*, std::size_t length, std::uint64_t, unsigned) {
  return registration_of(domain, length);
}
void ibv_ack_async_event(ibv_async_event*) {}
const char* ibv_event_type_str(ibv_event_type) { return "local catastrophic error"; }
int ibv_query_ece(ibv_qp*, ibv_ece*) { return EOPNOTSUPP; }
int ibv_set_ece(ibv_qp*, ibv_ece*) { return EOPNOTSUPP; }
int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* state, int mask) {
  if ((mask & IBV_QP_DEST_QPN) != 0) pair->handle = state->dest_qp_num;
  return 0;
}
int ibv_dealloc_pd(ibv_pd* domain) { return destroy(domain); }
int ibv_dereg_mr(ibv_mr* region) { return destroy(region); }
int ibv_destroy_cq(ibv_cq* queue) { return destroy(static_cast<Queue*>(queue)); }
int ibv_destroy_qp(ibv_qp* pair) { return destroy(pair); }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
