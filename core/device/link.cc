#include "core/device/link.h"

#include <dlfcn.h>

#include <string_view>

#include "core/base/error.h"

namespace allfold::device {
namespace {

// From nvml.h, which not every toolkit has.
using NvmlGpu = void*;
constexpr int kNvlinkCapability = 2;  // NVML_P2P_CAPS_INDEX_NVLINK
constexpr int kCapable = 0;           // NVML_P2P_STATUS_OK

// It stays loaded and initialised: starting it is slow, and the program may be using it too.
class Nvml {
 public:
  explicit Nvml(const std::string& library)
      : handle_(dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) {
      const char* why = dlerror();  // NOLINT(concurrency-mt-unsafe): per thread in glibc.
      throw Error(ErrorCode::kUnsupported,
                  "NVML cannot be loaded: " + (why != nullptr ? why : library));
    }
    Call("nvmlInit_v2");
  }

  NvmlGpu Find(const Uuid& uuid) const {
    NvmlGpu gpu = nullptr;
    Call("nvmlDeviceGetHandleByUUID", UuidText(uuid).c_str(), &gpu);
    return gpu;
  }

  template <typename... Arguments>
  void Call(const std::string& name, Arguments... arguments) const {
    const int status = Function<int(Arguments...)>(name)(arguments...);
    if (status == 0) return;
    throw Error(ErrorCode::kUnsupported,
                name + " fails: " + Function<const char*(int)>("nvmlErrorString")(status));
  }

 private:
  template <typename Signature>
  Signature* Function(const std::string& name) const {
    void* const address = dlsym(handle_, name.c_str());
    if (address == nullptr) throw Error(ErrorCode::kUnsupported, "NVML has no " + name);
    return reinterpret_cast<Signature*>(address);
  }

  void* handle_;
};

}  // namespace

std::string UuidText(const Uuid& uuid) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += {kDigits[uuid[i] >> 4], kDigits[uuid[i] & 15]};
  }
  return text;
}

Link ExamineLink(const Uuid& gpu, std::span<const Uuid> peers, const std::string& library) {
  Link link;
  const auto attempt = [&](const auto& step) {
    try {
      step();
    } catch (const Error& error) {
      if (link.problem.empty()) link.problem = error.what();
    }
  };
  attempt([&] {
    const Nvml nvml(library);
    NvmlGpu own = nvml.Find(gpu);
    // A virtual machine may answer either question and not the other.
    attempt([&] {
      int status = kCapable;
      for (const Uuid& peer : peers) {
        if (peer == gpu || status != kCapable) continue;
        nvml.Call("nvmlDeviceGetP2PStatus", own, nvml.Find(peer), kNvlinkCapability, &status);
      }
      link.nvlink = status == kCapable;
    });
    // An idle GPU slows its link down. A narrow slot shows only in the current width.
    unsigned generation = 0;
    unsigned width = 0;
    nvml.Call("nvmlDeviceGetMaxPcieLinkGeneration", own, &generation);
    nvml.Call("nvmlDeviceGetCurrPcieLinkWidth", own, &width);
    if (generation == 0 || width == 0) return;
    link.pcie_generation = static_cast<int>(generation);
    link.pcie_width = static_cast<int>(width);
  });
  return link;
}

}  // namespace allfold::device
