// A step of a state machine changes several records, and freeing one may itself allocate, so a step cannot
// be undone when `new` fails. The process therefore keeps some of the heap in reserve. It is given up to
// let such a step finish, and new work is refused until it is back.
#pragma once

namespace towline {

/// Sets the reserve aside, and puts a handler in front of the process's new-handler. Only the first call
/// does anything.
void keep_heap_reserve();

/// Throws kUnavailable if the reserve has been drawn on and cannot be had back.
void check_heap_reserve();

/// While it lives, it says whether allocations of this thread may draw on the reserve. A caller's code must
/// not, nor a list that may be long.
class ReserveScope {
 public:
  explicit ReserveScope(bool may_draw = true);
  ReserveScope(const ReserveScope&) = delete;
  ReserveScope& operator=(const ReserveScope&) = delete;
  ~ReserveScope();

  bool may_draw() const { return may_draw_; }

 private:
  void* outer_;
  bool may_draw_;
};

}  // namespace towline
