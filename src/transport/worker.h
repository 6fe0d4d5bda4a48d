#pragma once

#include <array>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <vector>

#include "base/poller.h"
#include "transport/endpoint.h"

namespace towline {

/// Gives its endpoints their turns, on a thread that runs while it has any.
class Worker : public std::enable_shared_from_this<Worker> {
 public:
  /// Called with no lock held, after an endpoint that nobody had closed has thrown and has been fenced.
  using OnBroken = std::function<void(const Error&)>;

  Worker();

  /// Keeps the endpoint until it breaks or is closed. Throws kUnavailable if the thread cannot start.
  void add(const std::shared_ptr<Endpoint>& endpoint, OnBroken on_broken, Threads& threads);
  void wake(Endpoint& endpoint);
  std::size_t load() const;
  /// For its endpoints, within one turn. It is small enough to stay in the cache.
  std::span<char> scratch() { return scratch_->bytes; }

 private:
  using Endpoints = std::list<std::shared_ptr<Endpoint>>;
  /// It starts in the middle of a page. Tensors start near a page's beginning, and on AMD's CPUs the kernel
  /// copies at half the speed if the two ends lie a few bytes apart within their pages.
  struct alignas(4096) Scratch {
    std::array<char, 2048> unused;
    std::array<char, 256 * kKiB> bytes;
  };

  void run();
  /// Returns how many endpoints are ready. Nothing once none is left.
  std::optional<std::size_t> await();
  void make_ready(Endpoint& endpoint);
  void take_turn();
  void advance(Endpoint& endpoint);
  void watch(Endpoint& endpoint, Endpoint::Wait wait);
  void remove(std::shared_ptr<Endpoint> endpoint);

  Fd epoll_;
  Signal waker_;
  std::unique_ptr<Scratch> scratch_;
  std::set<std::pair<Time, Endpoint*>> alarms_;

  mutable std::mutex mutex_;
  Endpoints ready_;
  Endpoints waiting_;
  bool has_thread_ = false;
  bool is_asleep_ = false;
};

/// The workers of one node. Not thread-safe.
class Workers {
 public:
  Workers(Threads& threads, unsigned count) : threads_(threads), all_(count) { all_.front() = first_; }

  /// Picks the worker that has the fewest of `siblings`, and then the fewest endpoints. Where that cannot
  /// start, one that runs will do. Throws kUnavailable.
  void add(const std::shared_ptr<Endpoint>& endpoint, const Worker::OnBroken& on_broken,
           std::span<const std::weak_ptr<Endpoint>> siblings);
  /// For endpoints that share state without a lock.
  void add_to_first(const std::shared_ptr<Endpoint>& endpoint, Worker::OnBroken on_broken) {
    first_->add(endpoint, std::move(on_broken), threads_);
  }

 private:
  Threads& threads_;
  /// It has its descriptors from the start, so that a node that runs out of them still has a worker.
  const std::shared_ptr<Worker> first_ = std::make_shared<Worker>();
  std::vector<std::weak_ptr<Worker>> all_;
};

}  // namespace towline
