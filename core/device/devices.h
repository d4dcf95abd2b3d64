// The machine's CUDA devices. Nothing here creates a context.
#ifndef ALLFOLD_CORE_DEVICE_DEVICES_H_
#define ALLFOLD_CORE_DEVICE_DEVICES_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace allfold::device {

// 0 where there is no driver.
int Count();

// The newest CUDA that the driver supports, or 0 where there is no driver.
int DriverVersion();
// Such as "13.0".
std::string VersionText(int version);

// Why a driver that is installed cannot be used. Empty if it can, or there is none, or no GPU.
std::string DriverProblem();

// Why Count is 0.
std::string WhyNone();

// Throws kInvalidArgument unless there is such a device.
void CheckOrdinal(int device);

struct Description {
  std::string name;
  std::array<uint8_t, 16> uuid{};
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
  size_t memory = 0;
};
Description Describe(int device);

}  // namespace allfold::device

#endif  // ALLFOLD_CORE_DEVICE_DEVICES_H_
