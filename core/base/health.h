// Whether a communicator has failed, and why. Shared by its control plane and its back ends.
#ifndef ALLFOLD_CORE_BASE_HEALTH_H_
#define ALLFOLD_CORE_BASE_HEALTH_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "core/base/error.h"

namespace allfold {

// Thread-safe.
class Health {
 public:
  using Listener = std::function<void(const Error&)>;

  // An early listener runs before failed() is true, and so before any caller can act on the
  // failure.
  enum class Order : uint8_t { kAfterCallers, kBeforeCallers };

  // Calls a listener once, on the thread that fails the communicator, or at once if it has failed.
  // A listener is quick and does not call Fail. None runs after its subscription is destroyed. The
  // newest runs first, so kernels are released before a log callback, which may block, is told.
  class Subscription {
   public:
    Subscription(Health& health, Listener listener, Order order = Order::kAfterCallers);
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription();

   private:
    Health& health_;
    std::list<Listener>& list_;
    std::list<Listener>::iterator position_;
  };

  bool failed() const { return failed_.load(std::memory_order_acquire); }

  // Makes this the health of a group or of survivors, whose ranks are `members` of `parent`. For
  // use before any other thread knows of it.
  void DescendFrom(const Health& parent, const std::vector<int>& members);

  // In such a descendant, adds to the message the number that the rank at fault has in the first
  // communicator, which is the one that its user knows. Idempotent.
  Error Explain(const Error& error) const;

  // An error of the survivors' communicator, for a caller who will not get that communicator, and
  // knows the ranks only by their numbers in its parent.
  Error ForParent(const Error& error) const;

  // Records `cause`, explained, unless there is an earlier one, and returns the first.
  const Error& Fail(const Error& cause);

  // Throws the first cause, if there is one.
  void Check() const {
    if (failed()) ThrowCause();
  }

 private:
  [[noreturn]] void ThrowCause() const;

  std::vector<int> parent_ranks_;  // These two are empty in a first communicator.
  std::vector<int> first_ranks_;
  std::mutex mutex_;
  std::atomic<bool> failed_ = false;
  std::optional<Error> cause_;  // Never changes once failed_ is set.
  std::list<Listener> early_listeners_;
  std::list<Listener> listeners_;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_HEALTH_H_
