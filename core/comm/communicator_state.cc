// Shutdown and restart, capture scopes and registration.
#include <algorithm>
#include <exception>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "core/base/log.h"
#include "core/base/trace.h"
#include "core/call/arguments.h"
#include "core/comm/communicator.h"
#include "core/config/agreement.h"
#include "core/device/runtime.h"

namespace allfold {

void Communicator::ForEachBackend(const std::function<void(Backend&)>& step) {
  try {
    const device::Scope scope(device());
    // NCCL goes first, as it may refuse to stop.
    for (const auto& backend : std::views::reverse(started_.backends)) step(*backend);
  } catch (const Error& error) {
    // A refusal changed nothing, and the caller may try again.
    if (error.code() == ErrorCode::kInvalidArgument || error.code() == ErrorCode::kInvalidState)
      throw;
    Poll();
    throw Error(health_.Fail(Blame(rank_, error)));
  }
}

void Communicator::ForEachRegistrar(const std::function<void(Registrar&)>& step) {
  ForEachBackend([&](Backend& backend) {
    if (Registrar* registrar = backend.registrar()) step(*registrar);
  });
}

void Communicator::CheckNoScope(const char* doing) const {
  if (!in_scope_) return;
  throw Error(ErrorCode::kInvalidState,
              std::string("a capture scope is open; end or cancel it before ") + doing);
}

void Communicator::SetShutDown(bool shut_down) {
  const TraceRange range(shut_down ? "shutdown" : "restart");
  const std::scoped_lock lock(mutex_);
  Check();
  if (shut_down_ == shut_down) return;
  CheckNoScope("a shutdown");
  channel_->Barrier(shut_down ? "shutting down" : "restarting");
  ForEachBackend(shut_down ? &Backend::Stop : &Backend::Start);
  eager_backend_ = nullptr;
  registered_.clear();
  shut_down_ = shut_down;
  Log(settings_, rank_, LogLevel::kInfo, shut_down ? "shut down" : "restarted");
  Check();  // The work that a shutdown waited for may have failed.
}

// All ranks take their groups in the order of the names. The first unfinished group in that order
// then has all its members' attention, so groups that overlap cannot deadlock.
void Communicator::SetGroupsShutDown(bool shut_down) {
  const std::scoped_lock lock(mutex_);
  Check();
  const std::vector<Lineage::Descendant> groups = lineage_.Descendants();
  std::string own = " ";
  for (const Lineage::Descendant& group : groups) own += group.name + " ";
  const std::vector<std::string> names =
      channel_->AllGather(shut_down ? "shutting down groups" : "restarting groups", own);

  std::exception_ptr first_error;
  for (const Lineage::Descendant& group : groups) {
    // A garbage collector frees a group at a different time on each rank.
    const auto holds = [word = " " + group.name + " "](const std::string& list) {
      return list.find(word) != std::string::npos;
    };
    if (std::ranges::count_if(names, holds) < group.communicator->world_size()) continue;
    try {
      group.communicator->SetShutDown(shut_down);
    } catch (const Error&) {
      // The members of the other groups are waiting.
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

void Communicator::BeginCaptureScope() {
  const std::scoped_lock lock(mutex_);
  CheckRunning();
  CheckNoScope("beginning another");
  ForEachRegistrar(&Registrar::BeginScope);
  in_scope_ = true;
}

void Communicator::EndCaptureScope() {
  const TraceRange range("end_capture_scope");
  const std::scoped_lock lock(mutex_);
  CheckRunning();
  if (!in_scope_) throw Error(ErrorCode::kInvalidState, "no capture scope is open");
  ForEachRegistrar(&Registrar::EndScope);
  in_scope_ = false;
}

void Communicator::CancelCaptureScope() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(in_scope_, false)) ForEachRegistrar(&Registrar::CancelScope);
}

void Communicator::ClearCaptures() {
  const TraceRange range("clear_captures");
  const std::scoped_lock lock(mutex_);
  CheckRunning();
  CheckNoScope("clearing captures");
  ForEachRegistrar(&Registrar::ClearScopes);
}

void Communicator::RegisterBuffer(const void* data, size_t size) {
  const TraceRange range("register_buffer", size);
  const Extent extent = {"data", data, size, false};
  CheckExtent(extent);
  if (size == 0)
    throw Error(ErrorCode::kInvalidArgument, "size is 0; there is nothing to register");
  const std::scoped_lock lock(mutex_);
  CheckRunning();
  const device::Scope scope(device());
  residence_.Check({&extent, 1}, false);
  ForEachRegistrar([&](Registrar& registrar) { registrar.Register(data, size); });
  registered_.insert(data);
}

void Communicator::UnregisterBuffer(const void* data) {
  const TraceRange range("unregister_buffer");
  const std::scoped_lock lock(mutex_);
  CheckRunning();
  const auto found = registered_.find(data);
  if (found == registered_.end()) {
    throw Error(ErrorCode::kInvalidArgument,
                "data is not registered; pass the address that was, and note that a shutdown "
                "undoes all registrations");
  }
  ForEachRegistrar([&](Registrar& registrar) { registrar.Unregister(data); });
  registered_.erase(found);
}

}  // namespace allfold
