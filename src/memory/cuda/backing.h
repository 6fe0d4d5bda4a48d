// A program may give its GPU addresses new pages at any time, as vLLM's sleep mode does. A kernel that meets
// an unmapped page ruins the context, and a mapping or a key of the old pages gives wrong bytes. So a layout
// remembers its buffers at its first use, and a later use fails if they have changed.
#pragma once

#include <mutex>

#include "memory/cuda/mirror.h"
#include "memory/export.h"
#include "memory/layout.h"
#include "memory/until.h"

namespace towline::cuda {

/// The buffers under a layout, but for Towline's own. Copies of the layout share it. Thread-safe.
class Backing {
 public:
  /// Null before the first use.
  std::shared_ptr<const Buffers> buffers() const;
  /// Returns those of the first call.
  std::shared_ptr<const Buffers> note(Buffers found);

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Buffers> buffers_;
};

/// Asks the driver about each buffer of a layout. Throws kInvalidArgument if one is gone.
void check_backing(const Layout& layout);
/// False if the layout's first use has found other pages than those of the export. It asks no driver.
bool is_of_same_pages(const Export& exported, const Layout& layout);
/// The parts of a layout that has been checked, which neighbours can map by file. Waits for the driver.
ExportMap share_backing(const Layout& layout);

/// The same layout, but with its runs spelled out if `shared` lacks what lies between them.
Layout fitted_to(const Layout& layout, const ExportMap& shared);

/// Readies a part of a layout for one copy. Mapped buffers are reached through their mirrors, which it keeps.
class Access {
 public:
  /// Throws as `check_backing` and `until` do.
  Access(const Layout& layout, Range range, const Until& until);

  const Shifts& shifts() const { return shifts_; }
  /// For a copy that uses the layout's own addresses.
  void check_before();
  /// For one that has written through mirrors, whose pages the program may have given up meanwhile.
  void check_after() const;

 private:
  /// Returns the mapped buffers that have no mirror.
  Buffers find_mirrors();

  Buffers buffers_;
  /// They have only just been looked up.
  bool are_fresh_ = false;
  std::vector<std::shared_ptr<Mirror>> mirrors_;
  Shifts shifts_;
};

}  // namespace towline::cuda
