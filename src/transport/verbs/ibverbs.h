// The entry points of libibverbs, and what its NICs and queue pairs share. Only the files that need verbs.h
// include this. Posting and polling are inline there, and go straight to the provider.
#pragma once

#include <infiniband/verbs.h>

#include <map>
#include <memory>

#include "base/library.h"
#include "transport/verbs/nic.h"

namespace towline::verbs {

struct Ibverbs {
  Library library{"libibverbs.so.1",
                  "RDMA needs rdma-core 34 or later (on Debian, libibverbs1 and ibverbs-providers)"};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define TOWLINE_NEED(name, symbol) decltype(&::symbol) name = library.need<decltype(&::symbol)>(#symbol)
  TOWLINE_NEED(get_device_list, ibv_get_device_list);
  TOWLINE_NEED(free_device_list, ibv_free_device_list);
  TOWLINE_NEED(get_device_name, ibv_get_device_name);
  TOWLINE_NEED(open_device, ibv_open_device);
  TOWLINE_NEED(close_device, ibv_close_device);
  TOWLINE_NEED(query_device, ibv_query_device);
  TOWLINE_NEED(query_port, ibv_query_port);
  TOWLINE_NEED(query_gid, _ibv_query_gid_ex);
  TOWLINE_NEED(alloc_pd, ibv_alloc_pd);
  TOWLINE_NEED(dealloc_pd, ibv_dealloc_pd);
  TOWLINE_NEED(reg_mr, ibv_reg_mr_iova2);
  TOWLINE_NEED(reg_dmabuf_mr, ibv_reg_dmabuf_mr);
  TOWLINE_NEED(dereg_mr, ibv_dereg_mr);
  TOWLINE_NEED(create_cq, ibv_create_cq);
  TOWLINE_NEED(destroy_cq, ibv_destroy_cq);
  TOWLINE_NEED(create_qp, ibv_create_qp);
  TOWLINE_NEED(modify_qp, ibv_modify_qp);
  TOWLINE_NEED(destroy_qp, ibv_destroy_qp);
  TOWLINE_NEED(wc_status_str, ibv_wc_status_str);
  TOWLINE_NEED(get_async_event, ibv_get_async_event);
  TOWLINE_NEED(ack_async_event, ibv_ack_async_event);
  TOWLINE_NEED(event_type_str, ibv_event_type_str);
  TOWLINE_NEED(query_ece, ibv_query_ece);
  TOWLINE_NEED(set_ece, ibv_set_ece);
  /// The second came with rdma-core 35, and gives 2 if the kernel keeps pinned pages with the parent by
  /// itself.
  int (*fork_init)() = library.find<int (*)()>("ibv_fork_init");
  int (*fork_status)() = library.find<int (*)()>("ibv_is_fork_initialized");
// NOLINTEND(bugprone-macro-parentheses)
#undef TOWLINE_NEED
};

/// Throws kUnavailable.
const Ibverbs& ibverbs();

/// Owns an object of libibverbs, and keeps `parent` for as long. A forked child leaves it alone, as the
/// kernel would destroy the parent's.
template <class Object>
std::shared_ptr<Object> owned(Object* object, int (*destroy)(Object*), std::shared_ptr<void> parent) {
  return {object, [destroy, parent = std::move(parent), generation = fork_generation()](Object* last) {
            if (generation == fork_generation()) destroy(last);
          }};
}

/// A port as it is now. Addresses change when a link goes down and comes back.
struct Outlet {
  std::shared_ptr<ibv_pd> domain;
  /// Shared by all its pairs.
  std::shared_ptr<ibv_cq> completions{};
  std::uint8_t number = 0;
  ibv_port_attr port{};
  std::uint8_t gid_index = 0;
  bool is_roce_v2 = false;
  wire::Gid gid{};
  std::uint8_t traffic_class = 0;
  std::uint8_t service_level = 0;
  std::uint8_t ack_timeout = 0;
  std::uint16_t pkey_index = 0;
};

/// An open device, and the names of the ports that are wanted of it, by their numbers.
struct WatchedDevice {
  std::shared_ptr<ibv_context> context;
  std::map<int, std::string> ports;
};

std::shared_ptr<NicEvents> watch_devices(std::vector<WatchedDevice> devices);
/// Throws kUnavailable unless the port can be used.
std::shared_ptr<Nic> open_port(std::shared_ptr<ibv_pd> domain, const ibv_device_attr& device,
                               std::uint8_t number, std::string name, const Options& options);

/// `reads` is the most that the device can have outstanding in that role.
std::unique_ptr<QueuePair> create_pair(Outlet outlet, Nic::Role role, int reads);

/// Throws kUnavailable for a call that failed with `number`. Running out of locked memory has many numbers.
[[noreturn]] void fail_to_allocate(std::string_view what, int number = errno);

}  // namespace towline::verbs
