#include "core/base/health.h"

#include <string>
#include <string_view>
#include <utility>

#include "core/base/parse.h"

namespace allfold {

Health::Subscription::Subscription(Health& health, Listener listener, Order order)
    : health_(health),
      list_(order == Order::kBeforeCallers ? health.early_listeners_ : health.listeners_) {
  const std::scoped_lock lock(health_.mutex_);
  if (health_.cause_) listener(*health_.cause_);
  position_ = list_.insert(list_.begin(), std::move(listener));
}

Health::Subscription::~Subscription() {
  const std::scoped_lock lock(health_.mutex_);
  list_.erase(position_);
}

void Health::DescendFrom(const Health& parent, const std::vector<int>& members) {
  parent_ranks_ = members;
  first_ranks_ = members;
  if (parent.first_ranks_.empty()) return;
  for (int& rank : first_ranks_) rank = parent.first_ranks_[rank];
}

Error Health::Explain(const Error& error) const {
  constexpr size_t kMaxText = 4000;  // Leaves room for the note in a message that is passed on.
  const int rank = error.rank();
  const std::string_view text = error.what();
  if (rank < 0 || rank >= std::ssize(first_ranks_)) return error;
  const std::string note = " (rank " + std::to_string(rank) + " here is rank " +
                           std::to_string(first_ranks_[rank]) + " of the first communicator)";
  if (text.ends_with(note)) return error;
  return {error.code(), PlainText(text, kMaxText) + note, rank};
}

Error Health::ForParent(const Error& error) const {
  const int rank = error.rank();
  if (rank < 0 || rank >= std::ssize(parent_ranks_)) return error;
  const int old = parent_ranks_[rank];
  return {error.code(),
          "the survivors cannot go on because of rank " + std::to_string(old) +
              "; in their new numbering, " + Explain(error).what(),
          old};
}

const Error& Health::Fail(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (!cause_) {
    cause_ = Explain(cause);
    for (const Listener& listener : early_listeners_) listener(*cause_);
    failed_.store(true, std::memory_order_release);
    for (const Listener& listener : listeners_) listener(*cause_);
  }
  return *cause_;
}

void Health::ThrowCause() const {
  throw Error(cause_.value_or(Error(ErrorCode::kInternal, "a failure has no cause")));
}

}  // namespace allfold
