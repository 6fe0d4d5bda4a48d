#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "transport/rdma/fabric.h"

namespace towline::rdma {

/// What the lanes to one peer share: the NICs, and what they have found out. Any thread may use it.
class Path {
 public:
  /// If RDMA is `required`, no chunk goes over TCP.
  Path(std::shared_ptr<Fabric> fabric, std::string peer, bool required)
      : fabric_(std::move(fabric)), peer_(std::move(peer)), required_(required) {}

  Fabric& fabric() const { return *fabric_; }
  bool is_required() const { return required_; }

  /// `way` names a rail. The loss of one that has worked is logged.
  void works(const std::string& way);
  void fails(const std::string& way, const std::string& why);
  /// Why one end has no buffer to stage through; empty once staging has worked.
  void set_staging_problem(const std::string& why);

  std::string problems() const;
  /// For the statistics.
  std::string findings() const;

 private:
  const std::shared_ptr<Fabric> fabric_;
  const std::string peer_;
  const bool required_;
  mutable std::mutex mutex_;
  /// The problem of each way; empty if it works.
  std::map<std::string, std::string> ways_;
  std::string staging_problem_;
};

}  // namespace towline::rdma
