// Checks that a call's buffers are on the communicator's device.
#ifndef ALLFOLD_CORE_COMM_RESIDENCE_H_
#define ALLFOLD_CORE_COMM_RESIDENCE_H_

#include <span>

#include "core/call/arguments.h"
#include "core/config/settings.h"

namespace allfold {

class ResidenceCheck {
 public:
  // For the CPU this neither loads nor initialises CUDA, so the process may still fork. It then
  // knows device memory only if the program had loaded the driver by now.
  explicit ResidenceCheck(int device);

  // Throws kInvalidArgument.
  void Check(std::span<const Extent> extents, bool captured) const;

 private:
  void CheckOnCpu(const Extent& extent) const;
  void CheckOnGpu(std::span<const Extent> extents, bool captured) const;

  int device_;
  void* get_attributes_ = nullptr;  // The loaded driver's cuPointerGetAttributes; for the CPU only.
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_RESIDENCE_H_
