#include "core/comm/registrations.h"

#include <string>
#include <utility>
#include <vector>

#include "core/base/trace.h"
#include "core/comm/residence.h"
#include "core/device/runtime.h"

namespace allfold {

void Registrations::ForEachRegistrar(const std::function<void(Registrar&)>& step) {
  lifecycle_.ForEachBackend([&](Backend& backend) {
    if (Registrar* registrar = backend.registrar()) step(*registrar);
  });
}

void Registrations::ForEachAllocator(const std::function<void(Allocator&)>& step) {
  lifecycle_.ForEachBackend([&](Backend& backend) {
    if (Allocator* allocator = backend.allocator()) step(*allocator);
  });
}

void Registrations::CheckNoScope(const char* doing) const {
  if (!in_scope_) return;
  throw Error(ErrorCode::kInvalidState,
              std::string("a capture scope is open; end or cancel it before ") + doing);
}

void Registrations::BeginScope() {
  lifecycle_.CheckRunning();
  CheckNoScope("beginning another");
  ForEachRegistrar(&Registrar::BeginScope);
  in_scope_ = true;
}

void Registrations::EndScope() {
  const TraceRange range("end_capture_scope");
  lifecycle_.CheckRunning();
  if (!in_scope_) throw Error(ErrorCode::kInvalidState, "no capture scope is open");
  ForEachRegistrar(&Registrar::EndScope);
  in_scope_ = false;
}

void Registrations::CancelScope() {
  if (std::exchange(in_scope_, false)) ForEachRegistrar(&Registrar::CancelScope);
}

void Registrations::ClearScopes() {
  const TraceRange range("clear_captures");
  lifecycle_.CheckRunning();
  CheckNoScope("clearing captures");
  ForEachRegistrar(&Registrar::ClearScopes);
}

void Registrations::Register(const void* data, size_t size) {
  const TraceRange range("register_buffer", size);
  const Extent extent = {"data", data, size, false};
  CheckExtent(extent);
  if (size == 0)
    throw Error(ErrorCode::kInvalidArgument, "size is 0; there is nothing to register");
  lifecycle_.CheckRunning();
  const device::Scope scope(lifecycle_.settings().device);
  ResidenceCheck(lifecycle_.settings().device).Check({&extent, 1}, false);
  ForEachRegistrar([&](Registrar& registrar) { registrar.Register(data, size); });
  registered_.insert(data);
}

void Registrations::Unregister(const void* data) {
  const TraceRange range("unregister_buffer");
  lifecycle_.CheckRunning();
  const auto found = registered_.find(data);
  if (found == registered_.end()) {
    throw Error(ErrorCode::kInvalidArgument,
                "data is not registered; pass the address that was, and note that a shutdown "
                "undoes all registrations");
  }
  ForEachRegistrar([&](Registrar& registrar) { registrar.Unregister(data); });
  registered_.erase(found);
}

std::unique_ptr<device::Buffer> Registrations::NewSymmetric(size_t size) {
  const TraceRange range("buffer_new_symmetric", size);
  lifecycle_.CheckRunning();
  ForEachAllocator(&Allocator::Reclaim);

  // Running out of memory is an error on every rank, and no failure of the communicator.
  const int device = lifecycle_.settings().device;
  std::unique_ptr<device::Buffer> buffer;
  std::string problem;
  try {
    const device::Scope scope(device);
    lifecycle_.backends().ForEach([&](Backend& backend) {
      Allocator* const allocator = backend.allocator();
      if (allocator == nullptr || size == 0) return;
      buffer = std::make_unique<device::Buffer>(device, size, allocator->Allocate(size));
    });
    if (!buffer) buffer = std::make_unique<device::Buffer>(device, size);
  } catch (const Error& error) {
    problem = static_cast<char>(error.code()) + std::string(Blame(lifecycle_.rank(), error).what());
  }
  const std::vector<std::string> problems =
      lifecycle_.channel().AllGather("allocating a symmetric buffer", problem);
  for (int rank = 0; rank < std::ssize(problems); ++rank) {
    if (problems[rank].empty()) continue;
    throw Error(static_cast<ErrorCode>(problems[rank][0]), problems[rank].substr(1), rank);
  }
  ForEachAllocator(&Allocator::ShareAllocated);
  return buffer;
}

}  // namespace allfold
