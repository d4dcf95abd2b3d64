#include "core/base/health.h"

#include <utility>

namespace allfold {

Health::Subscription::Subscription(Health& health, Listener listener) : health_(health) {
  const std::scoped_lock lock(health_.mutex_);
  if (health_.cause_) listener(*health_.cause_);
  position_ = health_.listeners_.insert(health_.listeners_.end(), std::move(listener));
}

Health::Subscription::~Subscription() {
  const std::scoped_lock lock(health_.mutex_);
  health_.listeners_.erase(position_);
}

const Error& Health::Fail(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (!cause_) {
    cause_ = cause;
    failed_.store(true, std::memory_order_release);
    for (const Listener& listener : listeners_) listener(*cause_);
  }
  return *cause_;
}

void Health::ThrowCause() const {
  throw Error(cause_.value_or(Error(ErrorCode::kInternal, "a failure has no cause")));
}

}  // namespace allfold
