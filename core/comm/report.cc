#include "core/comm/report.h"

#include <sched.h>
#include <sys/mman.h>

#include <cerrno>
#include <vector>

#include "core/backends/nccl/library.h"
#include "core/backends/ucx/library.h"
#include "core/base/error.h"
#include "core/bootstrap/descriptor.h"
#include "core/config/options.h"
#include "core/device/devices.h"
#include "core/device/link.h"
#include "core/device/runtime.h"
#include "core/routing/placement.h"

namespace allfold {
namespace {

std::string DescribeDriver() {
#ifdef CUDART_VERSION
  const int version = device::DriverVersion();
  return (version != 0 ? "supports CUDA " + device::VersionText(version) : "none") +
         "; allfold uses CUDA " + device::VersionText(CUDART_VERSION);
#else
  return "not used";
#endif
}

std::string DescribeGpus(int count) {
  if (count == 0) return "none (" + device::WhyNone() + ")";
  std::string text = std::to_string(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const device::Description gpu = device::Describe(ordinal);
    text += "\n  " + std::to_string(ordinal) + ": " + gpu.name + ", sm_" +
            std::to_string(gpu.major * 10 + gpu.minor) + ", " +
            std::to_string(gpu.multiprocessors) + " multiprocessors, " +
            std::to_string(gpu.memory >> 20) + " MiB, " + device::UuidText(gpu.uuid);
  }
  return text;
}

std::string DescribePeerAccess(int count) {
  if (count < 2) return "not needed with fewer than two GPUs";
  std::string text = "as the driver claims; each communicator tests it";
  if (PeerAccessIsDisabled()) text += "; NCCL's variables turn it off";
  for (int from = 0; from < count; ++from) {
    std::string peers;
    for (int to = 0; to < count; ++to) {
      int reaches = 0;
      if (to != from)
        device::Check(cudaDeviceCanAccessPeer(&reaches, from, to), "examining peer access");
      if (reaches != 0) peers += " " + std::to_string(to);
    }
    text += "\n  " + std::to_string(from) + " reaches" + (peers.empty() ? " none" : peers);
  }
  return text;
}

std::string DescribeLinks(int count) {
  if (count == 0) return "none";
  std::vector<device::Uuid> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus[ordinal] = device::Describe(ordinal).uuid;
  std::string text = "according to NVML";
  for (int from = 0; from < count; ++from) {
    const device::Link link = device::ExamineLink(gpus[from], gpus);
    text += "\n  " + std::to_string(from) + ": PCIe";
    if (link.pcie_width != 0) {
      text += " " + std::to_string(link.pcie_generation) + " x" + std::to_string(link.pcie_width);
    }
    std::string peers;
    for (int to = 0; to < count; ++to) {
      if (to != from && device::ExamineLink(gpus[from], {&gpus[to], 1}).nvlink)
        peers += " " + std::to_string(to);
    }
    if (!peers.empty()) text += ", and NVLink to" + peers;
    if (!link.problem.empty()) text += " (" + link.problem + ")";
  }
  return text;
}

std::string DescribeNccl(const Settings& settings) {
  const nccl::Library library = nccl::Probe(settings.nccl_library);
  if (library.version == 0) return "none (" + library.problem + ")";
  return nccl::VersionText(library.version) + " at " + library.path;
}

std::string DescribeUcx(const Settings& settings) {
  const ucx::Library library = ucx::Probe(settings.ucx_library);
  if (library.version == 0) return "none (" + library.problem + ")";
  const std::string text =
      ucx::VersionText(library.version) + " at " + library.path + "\n  transports: ";
  try {
    return text + ucx::DescribeTransports(library.api);
  } catch (const Error& error) {
    return text + "none (" + error.what() + ")";
  }
}

std::string DescribeSharedMemory() {
  const bootstrap::Descriptor file(memfd_create("allfold", MFD_CLOEXEC));
  if (!file.valid()) return SystemError("files in /dev/shm, as memfd_create fails", errno).what();
  return "anonymous (memfd); /dev/shm only for ranks in different network namespaces";
}

std::string DescribeCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return "unknown";
  return std::to_string(CPU_COUNT(&cores)) + " for this process";
}

}  // namespace

std::string DescribeMachine() {
  const Options::Resolved environment = Options().Resolve(nullptr);
  const int count = device::Count();
  std::string text = "CUDA driver: " + DescribeDriver() + "\n";
  text += "GPUs: " + DescribeGpus(count) + "\n";
  text += "Peer access: " + DescribePeerAccess(count) + "\n";
  text += "Links: " + DescribeLinks(count) + "\n";
  text += "NCCL: " + DescribeNccl(environment.settings) + "\n";
  text += "UCX: " + DescribeUcx(environment.settings) + "\n";
  text += "Shared memory: " + DescribeSharedMemory() + "\n";
  text += "CPU cores: " + DescribeCores() + "\n";
  if (const std::string problem = device::DriverProblem(); !problem.empty())
    text += "Problem: " + problem + "\n";
  if (environment.error) text += std::string("Problem: ") + environment.error->what() + "\n";
  return text;
}

}  // namespace allfold
