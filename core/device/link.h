// How a GPU is wired, according to NVML, which is loaded at run time. CUDA itself says only whether
// two GPUs reach each other, and not over what.
#ifndef ALLFOLD_CORE_DEVICE_LINK_H_
#define ALLFOLD_CORE_DEVICE_LINK_H_

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace allfold::device {

using Uuid = std::array<uint8_t, 16>;

// As nvidia-smi prints it.
std::string UuidText(const Uuid& uuid);

struct Link {
  bool nvlink = false;      // To every one of the peers, directly or through a switch.
  int pcie_generation = 0;  // These two are 0 if either is unknown.
  int pcie_width = 0;
  std::string problem{};  // What NVML could not tell, if anything.
};

// The GPU itself may be among `peers`. NVML also knows GPUs that CUDA_VISIBLE_DEVICES hides.
Link ExamineLink(const Uuid& gpu, std::span<const Uuid> peers,
                 const std::string& library = "libnvidia-ml.so.1");

}  // namespace allfold::device

#endif  // ALLFOLD_CORE_DEVICE_LINK_H_
