#include "core/device/link.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace allfold::device {
namespace {

Uuid Gpu(uint8_t number) { return {number, 0x01, 0x23, 0x45, 0x67, 0x89, 0xab, 0xcd, 0xef}; }

std::string Examine(uint8_t gpu, const std::vector<uint8_t>& numbers,
                    const std::string& library = "core/device/libfake_nvml.so") {
  std::vector<Uuid> peers;
  peers.reserve(numbers.size());
  for (const uint8_t number : numbers) peers.push_back(Gpu(number));
  const Link link = ExamineLink(Gpu(gpu), peers, library);
  return std::string(link.nvlink ? "NVLink " : "PCIe ") + std::to_string(link.pcie_generation) +
         "x" + std::to_string(link.pcie_width) + (link.problem.empty() ? "" : ": " + link.problem);
}

TEST(Link, IsNvlinkOnlyIfEveryPeerIsOnIt) {
  EXPECT_EQ(Examine(1, {0, 1, 2}), "NVLink 5x16");
  EXPECT_EQ(Examine(3, {3, 3, 4, 4}), "NVLink 4x8");
  EXPECT_EQ(Examine(3, {0, 3, 4}), "PCIe 4x8");
  EXPECT_EQ(Examine(0, {0, 1, 4}), "PCIe 5x16");
}

TEST(Link, WhatNvmlCannotTellIsPcieWithAReason) {
  EXPECT_EQ(Examine(0, {1, 9}), "PCIe 5x16: nvmlDeviceGetHandleByUUID fails: Not Found");
  EXPECT_EQ(Examine(9, {1, 9}), "PCIe 0x0: nvmlDeviceGetHandleByUUID fails: Not Found");
  EXPECT_EQ(Examine(5, {0, 5}), "PCIe 0x0: nvmlDeviceGetP2PStatus fails: Not Supported");
  EXPECT_EQ(Examine(0, {1}, "libm.so.6"), "PCIe 0x0: NVML has no nvmlInit_v2");
  EXPECT_TRUE(
      Examine(0, {1}, "./none.so").starts_with("PCIe 0x0: NVML cannot be loaded: ./none.so"));
  setenv("FAKE_NVML_NO_DRIVER", "1", 1);
  EXPECT_EQ(Examine(0, {1}), "PCIe 0x0: nvmlInit_v2 fails: Driver Not Loaded");
  unsetenv("FAKE_NVML_NO_DRIVER");
}

}  // namespace
}  // namespace allfold::device
