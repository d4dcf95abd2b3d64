#include "tests/support/rank.h"

#include <strings.h>

#include <cstdlib>

#include "tests/support/hosts.h"
#include "tests/support/reference.h"

namespace allfold::multirank {
namespace {

constexpr size_t kArenaBytes = size_t{32} << 20;

}  // namespace

uint64_t Comm::Draw() { return seed_ = reference::Mix(seed_); }

Outcome Comm::Wait(int stream) const {
  bool done = false;
  Outcome outcome = allfold_comm_wait(get(), owner_->stream(stream).handle(), -1, &done);
  Require(done || !outcome.ok(), "a wait without a limit to be done");
  return outcome;
}

Outcome Comm::AwaitFailure() const {
  for (const double deadline = Now() + owner_->layout().Timeout();; Sleep(0.001)) {
    Outcome outcome = allfold_comm_check(get());
    if (!outcome.ok() || Now() > deadline) return outcome;
  }
}

std::vector<int> Comm::ParentRanks() const {
  std::vector<int> ranks(size());
  for (int i = 0; i < size(); ++i) Must(allfold_comm_get_parent_rank(get(), i, &ranks[i]));
  return ranks;
}

Rank::Rank(Board& board, const Layout& layout, int index)
    : board_(board),
      layout_(layout),
      index_(index),
      device_(layout.on_gpu() ? index % allfold_device_count() : ALLFOLD_DEVICE_CPU),
      streams_{Stream(device_), Stream(device_)},
      arena_(device_, stream(), kArenaBytes, MemoryKind::kPlain) {}

void Rank::Run(void (*body)(Rank&)) {
  ActAs(index_);
  UseDevice(device_);
  comm_count_ = static_cast<uint64_t>((board_.scenario * 10'000) + round()) << 32;
  Doing("the start");
  Barrier();
  try {
    body(*this);
  } catch (const client::LibraryError& error) {
    Fail(error.what());
  }
  Doing("the end");
  Quietly([] {});
}

bool Rank::in_host_memory() const {
  const char* memory = std::getenv("ALLFOLD_WORKSPACE_MEMORY");
  return on_gpu() && memory != nullptr && strcasecmp(memory, "host") == 0;
}

bool Rank::is_slow() const {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return true;
#else
  return on_gpu() && layout_.processes > 1;
#endif
}

void Rank::Quietly(const std::function<void()>& action) {
  for (const Stream& stream : streams_) stream.Drain();
  Barrier();
  action();
  Barrier();
}

template <typename T>
std::shared_ptr<T> Rank::MakeQuietly(const std::function<T*()>& make) {
  T* made = nullptr;
  Quietly([&] { made = make(); });
  return {made, [this](T* object) { Quietly([object] { delete object; }); }};
}

std::shared_ptr<Memory> Rank::Allocate(size_t bytes, MemoryKind kind) {
  return MakeQuietly<Memory>([&] { return new Memory(device_, stream(), bytes, kind); });
}

std::shared_ptr<Graph> Rank::Capture(const std::function<void()>& work, CaptureMode mode) {
  return MakeQuietly<Graph>([&] { return new Graph(stream(), work, mode); });
}

Config Rank::Configure(const Options& options) const {
  Options all = {{"timeout", Text(static_cast<int>(layout_.Timeout()), "s")}};
  if (on_nccl()) all.emplace_back("host_id", Text("machine", index_));
  if (on_ucx()) all.emplace_back("host_id", Text("machine", layout_.MachineOf(index_)));
  all.insert(all.end(), options.begin(), options.end());
  return client::NewConfig(all, device_);
}

allfold_unique_id Rank::NewId() {
  kept_.clear();
  if (layout_.networked) {
    return Exchange(client::NewId(index_ == 0 ? kFirstHostAddress : nullptr)).front();
  }
  return Exchange(client::NewId()).back();  // Its maker need not be rank 0.
}

Outcome Rank::TryJoin(const Config& config, Comm& comm) {
  const allfold_unique_id id = NewId();
  allfold_comm* joined = nullptr;
  Outcome outcome = allfold_comm_new(&id, index_, size(), config.get(), &joined);
  comm = Adopt(joined);
  return outcome;
}

Comm Rank::Join(const Options& options, Where where) {
  std::string step = "joining";
  for (const auto& [name, value] : options) step += Text(" ", name, "=", value);
  Doing(step);
  Comm comm;
  Must(TryJoin(Configure(options), comm), where);
  Barrier();
  Doing("after " + step);
  return comm;
}

Comm Rank::Group(const Comm& parent, const std::vector<int32_t>& members, const Options& options,
                 Where where) {
  Doing(Text("making a group of ", members.size()));
  allfold_comm* group = nullptr;
  Quietly([&] {
    if (!parent) return;
    const Config config = options.empty() ? nullptr : client::NewConfig(options);
    Must(allfold_comm_new_group(parent.get(), members.data(), members.size(), config.get(), &group),
         where);
  });
  return Adopt(group);
}

Comm Rank::Adopt(allfold_comm* comm) { return {*this, comm, ++comm_count_}; }

void Rank::ForEachAlgorithm(const std::function<void(Comm&)>& body) {
  if (on_nccl()) return ForEachMode(body);
  for (const char* algorithm : {"one_shot", "two_shot", "chunked"}) {
    Comm comm = Join({{"algorithm", algorithm}, {"workspace_size", "1M"}});
    body(comm);
  }
}

void Rank::ForEachMode(const std::function<void(Comm&)>& body) {
  if (!on_nccl()) {
    Comm comm = Join({{"workspace_size", "1M"}});
    return body(comm);
  }
  if (kept_.empty()) {
    Comm delegated = Join({{"workspace_size", "1M"}});
    Comm ordered = Join({{"workspace_size", "1M"}, {"deterministic", "true"}});
    kept_.push_back(std::move(delegated));
    kept_.push_back(std::move(ordered));
  }
  for (Comm& comm : kept_) body(comm);
}

void Rank::Go() {
  board_.fault_time = Now();
  const int first = index_ - (index_ % layout_.ranks_per_process());
  for (int i = 0; i < layout_.ranks_per_process(); ++i) board_.seats[first + i].gone = true;
  board_.meeting.Ring();
  board_.report.Ring();
}

uint64_t Random::Below(uint64_t limit) { return reference::Mix(++state_) % limit; }

}  // namespace allfold::multirank
