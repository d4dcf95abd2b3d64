#include "core/backends/nccl/backend.h"

#include <chrono>
#include <functional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "core/backends/nccl/library.h"
#include "core/backends/nccl/link.h"
#include "core/backends/nccl/session.h"
#include "core/base/log.h"
#include "core/device/runtime.h"

namespace allfold::nccl {
namespace {

using std::chrono::milliseconds;
using std::chrono::nanoseconds;

// For news that comes a little late: of a graph's end, or from the watchdog.
constexpr milliseconds kGrace(1000);
// Lets NCCL send the last call's data even if the process ends next, without exit handlers.
constexpr milliseconds kLinger(500);

bool WaitFor(nanoseconds limit, const std::function<bool()>& done) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    if (std::chrono::steady_clock::now() - start >= limit) return false;
    std::this_thread::sleep_for(milliseconds(10));
  }
  return true;
}

class NcclBackend final : public Backend {
 public:
  explicit NcclBackend(const BackendContext& context)
      : context_(context), rank_(context.channel.rank()) {}

  ~NcclBackend() override {
    if (!session_) return;
    const Tracker& tracker = session_->tracker();
    const bool closes_now = !tracker.failed() && tracker.Idle() && !tracker.HasGraphs();
    session_->Release();
    if (closes_now) WaitFor(kLinger, [this] { return session_->closed(); });
  }

  void Start() override {
    try {
      const Library library = Probe(context_.settings.nccl_library);
      if (library.version == 0) throw Error(ErrorCode::kNccl, library.problem, rank_);
      Log(context_.settings, rank_, LogLevel::kInfo,
          "starting NCCL " + VersionText(library.version) + " from " + library.path);
      UniqueId id;
      const Result result = rank_ == 0 ? library.api.get_unique_id(&id) : kSuccess;
      if (result != kSuccess) throw NcclError(library.api, result, rank_, "ncclGetUniqueId");
      id = context_.channel.AllGatherValue("NCCL's ID", id).front();
      session_ = Session::Open(context_, library, id);
    } catch (const Error& error) {
      Fail(error);
    }
    // The watchdog bounds each step of connecting.
    Await(nanoseconds::max(), [this] { return session_->connected(); });
    context_.channel.Barrier("NCCL's start");
  }

  void Stop() override {
    if (!session_) return;
    const Tracker& tracker = session_->tracker();
    const auto idle = [&] { return tracker.Idle(); };
    // The second wait leaves time for the watchdog, which can name a late rank.
    if (!Await(context_.settings.timeout, idle) && !Await(kGrace, idle)) {
      Fail({ErrorCode::kTimeout,
            "the collectives of rank " + std::to_string(rank_) +
                " did not finish within the timeout; wait for its streams before a shutdown",
            rank_});
    }

    const bool pinned = !Await(kGrace, [&] { return !tracker.HasGraphs(); });
    const std::vector<uint8_t> all =
        context_.channel.AllGatherValue("NCCL's stop", static_cast<uint8_t>(pinned));
    for (int rank = 0; rank < context_.channel.size(); ++rank) {
      if (all[rank] == 0) continue;
      throw Error(ErrorCode::kInvalidState,
                  "rank " + std::to_string(rank) +
                      " has a CUDA graph that holds NCCL calls; free such graphs before a shutdown",
                  rank);
    }

    const std::shared_ptr<Session> session = std::exchange(session_, nullptr);
    session->Release();
    if (!Await(context_.settings.timeout, [&] { return session->closed(); })) {
      Log(context_.settings, rank_, LogLevel::kWarn,
          "NCCL's memory will be released when the device is idle");
    }
  }

  void Run(const Call& call, Algorithm algorithm) override {
    std::function<void()> check;
    if (context_.settings.nccl_check_calls) check = [this, &call] { Compare(Sign(call.shape)); };
    try {
      session_->Run(call, algorithm, check);
    } catch (const Error&) {
      context_.health.Check();
      throw;
    }
  }

  void OrderBefore(uintptr_t stream) override {
    if (session_) session_->tracker().OrderBefore(device::AsStream(stream));
  }

 private:
  void Compare(const Signature& own) {
    const std::vector<Signature> all = context_.channel.AllGatherValue("collective call", own);
    for (int peer = 0; peer < context_.channel.size(); ++peer) {
      if (all[peer] != own) throw MismatchError(rank_, own, peer, all[peer]);
    }
  }

  // WaitFor, released by a failure or an interrupt.
  bool Await(nanoseconds limit, const std::function<bool()>& done) {
    return WaitFor(limit, [&] {
      const bool result = done();  // First, as a failure is also a way to be done.
      context_.health.Check();
      const auto& interrupted = context_.settings.interrupted;
      if (!result && interrupted && interrupted()) Fail(InterruptedError(rank_));
      return result;
    });
  }

  [[noreturn]] void Fail(const Error& error) { throw Error(context_.health.Fail(error)); }

  const BackendContext context_;
  const int rank_;
  std::shared_ptr<Session> session_;  // Null while stopped.
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(const BackendContext& context) {
  return std::make_unique<NcclBackend>(context);
}

}  // namespace allfold::nccl
