#include "core/base/trace.h"

#include <nvtx3/nvToolsExt.h>

namespace allfold {
namespace {

nvtxDomainHandle_t Domain() {
  static auto* const kDomain = nvtxDomainCreateA("allfold");
  return kDomain;
}

}  // namespace

TraceRange::TraceRange(const char* name, uint64_t bytes) {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = sizeof(attributes);
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  attributes.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  attributes.payload.ullValue = bytes;
  nvtxDomainRangePushEx(Domain(), &attributes);
}

TraceRange::~TraceRange() { nvtxDomainRangePop(Domain()); }

}  // namespace allfold
