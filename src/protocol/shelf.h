#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "protocol/admission.h"
#include "protocol/watches.h"

namespace towline::protocol {

/// The pool memory of pushed and kept items, one parcel for each content, and the resident cache.
///
/// A parcel is held by its deliveries, by the copy that fills it, and by the tensors that were taken from it.
/// A full parcel with a content id and no holder is cached until its room is needed; any other is freed.
class Shelf {
 public:
  struct Parcel {
    std::string content;
    std::shared_ptr<const Manifest> manifest;
    /// Empty until it has room.
    Slot slot{};
    bool is_full = false;
    std::size_t holders = 0;
    /// What its sender gave, or zero.
    std::uint64_t checksum = 0;
  };

  Shelf(Admission& admission, Watches& watches, Context& context)
      : admission_(admission), watches_(watches), context_(context) {}

  /// Holds the parcel of `content`, or a new one that asks for room. Throws kPoolFull if it could never fit,
  /// and kInvalidArgument if the content is known with other tensors.
  OpId acquire(const std::string& content, std::shared_ptr<const Manifest> manifest, const std::string& key);
  /// Makes a slot that is full into a parcel, which the slot's owner holds, unless the content is resident.
  void adopt(const std::string& content, std::shared_ptr<const Manifest> manifest, const Slot& slot);
  /// For the owner of a slot, adopted or not.
  void free(const Slot& slot);
  void hold(OpId parcel);
  void let_go(OpId parcel);
  /// Holds the parcel until `release` is called for `op`, as it is for every operation.
  void hold_for(OpId op, OpId parcel);
  void release(OpId op);
  /// Evicts the parcel that is held for `op`, if there is one: its bytes may be damaged.
  void distrust(OpId op);

  void on_room(OpId parcel, const Slot& slot) { parcels_.at(parcel).slot = slot; }
  void on_full(OpId parcel, std::uint64_t checksum) {
    parcels_.at(parcel).is_full = true;
    parcels_.at(parcel).checksum = checksum;
  }

  /// Admission has freed the slot of this cached parcel.
  void on_evicted(OpId parcel);
  /// Forgets every content id, and returns their number. Parcels in use are freed with their last holder.
  std::size_t clear();

  const Parcel& at(OpId parcel) const { return parcels_.at(parcel); }
  bool contains(OpId parcel) const { return parcels_.contains(parcel); }
  std::optional<OpId> find_full(const std::string& content) const;

  /// For the statistics: somebody has asked for content.
  void count_request(bool is_hit) { ++(is_hit ? hits_ : misses_); }
  void report(Stats& stats) const;

 private:
  void evict(OpId parcel);
  void forget_content(Parcel& parcel);

  Admission& admission_;
  Watches& watches_;
  Context& context_;
  std::unordered_map<OpId, Parcel> parcels_;
  std::map<std::string, OpId> by_content_;
  /// By the id of the slot, and by the operation.
  std::unordered_map<std::uint64_t, OpId> adopted_;
  std::unordered_map<OpId, OpId> held_for_;
  std::uint64_t evictions_ = 0;
  std::uint64_t hits_ = 0;
  std::uint64_t misses_ = 0;
};

}  // namespace towline::protocol
