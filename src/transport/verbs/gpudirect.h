#pragma once

#include "transport/verbs/nic.h"

namespace towline::verbs {

/// GPU memory that is ready to be registered with NICs: by dma-buf, or else by the kernel module that lets a
/// NIC's driver pin its pages.
class GpuMemory {
 public:
  GpuMemory(Range addresses, int device);
  /// Throws kUnavailable, with the causes of both ways.
  Registration register_with(Nic& nic, Rights rights) const;

 private:
  const Range addresses_;
  Fd dma_buf_;
  Outcome why_no_dma_buf_;
};

/// Has the NIC read a pattern into the GPU and another out of it, and checks both through CUDA. A wrong
/// setting of the PCI switches or of the IOMMU lets memory be registered, and then drops writes to it without
/// any error. Blocks, and throws kUnavailable.
void prove_gpudirect(const Nic& nic, int device);

}  // namespace towline::verbs
