// A communicator's capture scope, and its registered and symmetric buffers. It keeps the rules that
// are the same on every route, so a back end's Registrar sees only calls that are in order.
#ifndef ALLFOLD_CORE_COMM_REGISTRATIONS_H_
#define ALLFOLD_CORE_COMM_REGISTRATIONS_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <set>

#include "core/comm/lifecycle.h"
#include "core/device/buffer.h"

namespace allfold {

// capi/allfold.h has the contract of each method. Not thread-safe.
class Registrations {
 public:
  explicit Registrations(Lifecycle& lifecycle) : lifecycle_(lifecycle) {}

  void BeginScope();
  void EndScope();
  void CancelScope();
  void ClearScopes();
  void Register(const void* data, size_t size);
  void Unregister(const void* data);
  std::unique_ptr<device::Buffer> NewSymmetric(size_t size);

  void CheckNoScope(const char* doing) const;
  void ForgetAll() { registered_.clear(); }  // As the back ends do when they stop.

 private:
  void ForEachRegistrar(const std::function<void(Registrar&)>& step);
  void ForEachAllocator(const std::function<void(Allocator&)>& step);

  Lifecycle& lifecycle_;
  bool in_scope_ = false;
  std::multiset<const void*> registered_;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_REGISTRATIONS_H_
