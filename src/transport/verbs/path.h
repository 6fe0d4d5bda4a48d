#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "transport/verbs/fabric.h"

namespace towline::verbs {

/// What is known of RDMA from one peer, across its probe and its connections. Any thread may use it.
class Path {
 public:
  /// If RDMA is `required`, no chunk goes over TCP.
  Path(std::shared_ptr<Fabric> fabric, std::string peer, bool required)
      : fabric_(std::move(fabric)), peer_(std::move(peer)), required_(required) {}

  const std::shared_ptr<Fabric>& fabric() const { return fabric_; }
  bool is_required() const { return required_; }

  /// `problem` is empty if the rail works. The loss of one that has worked is logged.
  void note_rail(const std::string& name, const std::string& problem);
  /// Why one end has no ring that a NIC reaches; empty once staging has worked.
  void note_staging(const std::string& problem);

  /// Two ends that have keys, as `Plan::ends` names them, have failed where staging worked. That is
  /// remembered for a while, as each try costs a rail.
  void note_unreachable(std::pair<std::uint64_t, std::uint64_t> ends);
  bool is_unreachable(std::pair<std::uint64_t, std::uint64_t> ends) const;

  std::string problems() const;
  /// For the statistics.
  std::string findings() const;

 private:
  const std::shared_ptr<Fabric> fabric_;
  const std::string peer_;
  const bool required_;
  mutable std::mutex mutex_;
  std::map<std::string, std::string> problems_by_rail_;
  std::string staging_problem_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, Time> unreachable_until_;
  bool has_told_of_unreachable_ = false;
};

}  // namespace towline::verbs
