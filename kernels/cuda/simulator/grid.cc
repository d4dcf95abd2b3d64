#include "kernels/cuda/simulator/grid.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/cuda/machine.h"

namespace allfold::gpu {
namespace {

constexpr size_t kStackBytes = size_t{32} << 10;

void Require(bool condition, const char* problem) {
  if (condition) return;
  (void)std::fprintf(stderr, "simulated GPU: %s\n", problem);
  std::abort();
}

struct Meeting {
  uint32_t arrived = 0;
  uint32_t generation = 0;
};

struct HeldStore {
  void* address;
  uint64_t value;
  bool is_byte;
};

struct Block {
  Shared shared;
  uint32_t index = 0;
  bool expecting = false;
  Meeting barrier;
  std::array<bool, 2> any{};  // By the parity of the barrier's generation.
  std::array<Meeting, kManyWorkers / kWarpSize + 1> warps;
  std::array<std::array<float, kManyWorkers + kWarpSize>, 2> shuffled{};
  std::vector<HeldStore> held;
};

// Reused from kernel to kernel. It switches by longjmp, since swapcontext makes a system call.
struct Fiber {
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  std::jmp_buf context;
  bool started = false;
  bool done = false;
  Block* block = nullptr;
  uint32_t thread = 0;
  const Meeting* awaited = nullptr;
  uint32_t awaited_generation = 0;
};

struct Grid {
  SimulatedKernel kernel;
  const Args* args = nullptr;
  uint32_t blocks = 0;
  uint32_t threads = 0;
  uint32_t cluster = 1;
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): RunGrid seeds it.
  std::jmp_buf scheduler;
  std::deque<Fiber> fibers;
  Fiber* current = nullptr;
};
thread_local Grid grid;

// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
void Yield() {
  if (_setjmp(grid.current->context) == 0) _longjmp(grid.scheduler, 1);
}

void FiberMain() {
  for (;;) {
    grid.kernel.body(*grid.args, grid.current->block->shared);
    grid.current->done = true;
    Yield();
  }
}

[[gnu::noinline]] void Resume(Fiber& fiber) {
  grid.current = &fiber;
  if (_setjmp(grid.scheduler) != 0) return;
  if (fiber.started) _longjmp(fiber.context, 1);
  fiber.started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, FiberMain, 0);
  setcontext(&start);
}
// NOLINTEND(modernize-avoid-setjmp-longjmp)

bool OneIn(uint32_t chances) { return grid.random() % chances == 0; }
Block& CurrentBlock() { return *grid.current->block; }

Block& InCluster(uint32_t block) {
  return (&CurrentBlock() - CurrentBlock().index % grid.cluster)[block];
}

void Meet(Meeting& meeting, uint32_t members) {
  if (++meeting.arrived == members) {
    meeting = {0, meeting.generation + 1};
    return;
  }
  grid.current->awaited = &meeting;
  grid.current->awaited_generation = meeting.generation;
  Yield();
  grid.current->awaited = nullptr;
}

// Performs all but `keep` of the stores that a block holds back.
void Perform(Block& block, size_t keep) {
  std::ranges::shuffle(block.held, grid.random);
  for (; block.held.size() > keep; block.held.pop_back()) {
    const HeldStore& store = block.held.back();
    if (store.is_byte) {
      std::atomic_ref(*static_cast<uint8_t*>(store.address)).store(store.value);
    } else {
      std::atomic_ref(*static_cast<uint64_t*>(store.address)).store(store.value);
    }
  }
}

template <typename T>
T Peek(const T* address) {
  if (OneIn(4)) Yield();
  return std::atomic_ref(*const_cast<T*>(address)).load();
}

template <typename T>
T* Aligned(T* address) {
  Require(reinterpret_cast<uintptr_t>(address) % sizeof(Vec) == 0, "a misaligned vector");
  return address;
}

uint32_t ToBfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t ToFloat16(float value) {
  return std::isnan(value) ? 0x7fff : std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

}  // namespace

void RunGrid(const SimulatedKernel& kernel, const Plan& plan, const Args& args, uint64_t seed) {
  const uint32_t blocks = plan.blocks;
  const uint32_t threads = plan.threads;
  Require(blocks % plan.cluster == 0, "a grid of broken clusters");
  grid.cluster = plan.cluster;
  Require(blocks != 0 && threads % kWarpSize == 0 && threads <= kernel.max_threads, "a bad launch");
  grid.kernel = kernel;
  grid.args = &args;
  grid.blocks = blocks;
  grid.threads = threads;
  grid.random.seed(std::mt19937_64(seed)());
  if (OneIn(4)) std::this_thread::sleep_for(std::chrono::microseconds(grid.random() % 2000));

  std::vector<Block> block_states(blocks);
  std::vector<Fiber*> live;
  grid.fibers.resize(std::max<size_t>(grid.fibers.size(), size_t{blocks} * threads));
  for (uint32_t i = 0; i < blocks * threads; ++i) {
    Fiber& fiber = *live.emplace_back(&grid.fibers[i]);
    fiber.done = false;
    fiber.thread = i % threads;
    fiber.block = &block_states[i / threads];
    fiber.block->index = i / threads;
    if (fiber.thread == 0)
      std::memset(static_cast<void*>(&fiber.block->shared), 0xa5, sizeof(Shared));
  }

  while (!live.empty()) {
    std::ranges::shuffle(live, grid.random);
    const uint32_t stalled = grid.random() % (2 * blocks);
    bool runnable = false;
    for (Fiber* fiber : live) {
      if (fiber->awaited != nullptr && fiber->awaited->generation == fiber->awaited_generation) {
        continue;
      }
      runnable = true;
      if (fiber->block->index != stalled) Resume(*fiber);
    }
    Require(runnable, "some threads never reach a barrier");
    std::erase_if(live, [](const Fiber* fiber) { return fiber->done; });
    for (Block& block : block_states) Perform(block, live.empty() ? 0 : block.held.size() / 2);
    std::this_thread::yield();
  }
}

uint32_t ThreadIndex() { return grid.current->thread; }
uint32_t ThreadCount() { return grid.threads; }
uint32_t BlockIndex() { return CurrentBlock().index; }
uint32_t BlockCount() { return grid.blocks; }
uint64_t Nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

bool SyncAny(bool value) {
  Block& block = CurrentBlock();
  bool& any = block.any[block.barrier.generation % 2];
  any = value || (any && block.barrier.arrived != 0);
  Meet(block.barrier, grid.threads);
  return any;
}

void Sync() { SyncAny(false); }
void SyncWarp() { Meet(CurrentBlock().warps[ThreadIndex() / kWarpSize], kWarpSize); }

bool SyncWarpAll(bool value) {
  for (int mask = 1; mask < kWarpSize; mask *= 2) value &= ShuffleXor(value ? 1 : 0, mask) != 0;
  return value;
}

float ShuffleXor(float value, int mask) {
  Meeting& warp = CurrentBlock().warps[ThreadIndex() / kWarpSize];
  auto& values = CurrentBlock().shuffled[warp.generation % 2];
  values[ThreadIndex()] = value;
  Meet(warp, kWarpSize);
  return values[ThreadIndex() ^ mask];
}

void ExpectFromCluster(uint64_t* arrivals, uint32_t bytes) {
  if (!std::exchange(CurrentBlock().expecting, true)) arrivals[0] = arrivals[1] = bytes;
}

void WaitForCluster() {
  for (uint32_t block = 0; block < grid.cluster; ++block) {
    while (!InCluster(block).expecting) Yield();
  }
}

void SendInCluster(uint32_t block, float* place, float value, uint64_t* arrivals) {
  Require(block < grid.cluster && InCluster(block).expecting, "a message that no block expects");
  const auto there = [&]<typename T>(T* own) {
    const auto offset =
        reinterpret_cast<char*>(own) - reinterpret_cast<char*>(&CurrentBlock().shared);
    return reinterpret_cast<T*>(reinterpret_cast<char*>(&InCluster(block).shared) + offset);
  };
  *there(place) = value;
  *there(arrivals) -= sizeof(value);
}

void ReceiveFromCluster(uint64_t* arrivals) {  // NOLINT(readability-non-const-parameter)
  while (Peek(arrivals) != 0) Yield();
}

void WaitForPreviousKernel() {}
void AllowNextKernel() {}
uint32_t Pinned(uint32_t value) { return value; }
uint64_t Pinned(uint64_t value) { return value; }
void* Pin(void* address) { return address; }

Vec Load(const Vec* address) { return {Peek(&Aligned(address)->lo), Peek(&address->hi)}; }
void Store(Vec* address, Vec value) { *Aligned(address) = value; }

Vec LoadRelaxed(const Vec* address) { return Load(address); }
uint32_t LoadRelaxed(const uint32_t* address) { return Peek(address); }
uint8_t LoadRelaxed(const uint8_t* address) { return Peek(address); }
uint64_t LoadAcquire(const uint64_t* address) { return Peek(address); }

void StoreRelaxed(Vec* address, Vec value) {
  CurrentBlock().held.push_back({&Aligned(address)->lo, value.lo, false});
  CurrentBlock().held.push_back({&address->hi, value.hi, false});
}
void StoreRelaxed(uint8_t* address, uint8_t value) {
  CurrentBlock().held.push_back({address, value, true});
}
void StoreRelaxed(uint64_t* address, uint64_t value) { std::atomic_ref(*address).store(value); }
void StoreRelaxed(uint32_t* address, uint32_t value) { std::atomic_ref(*address).store(value); }

Vec LoadRelaxed(const Vec* address, CacheHint /*hint*/) { return LoadRelaxed(address); }
uint32_t LoadRelaxed(const uint32_t* address, CacheHint /*hint*/) { return LoadRelaxed(address); }
void StoreRelaxed(Vec* address, Vec value, CacheHint /*hint*/) { StoreRelaxed(address, value); }
void Add(uint32_t* address, uint32_t value, CacheHint /*hint*/) { Add(address, value); }

uint32_t FetchAdd(uint32_t* address, uint32_t value, CacheHint /*hint*/) {
  return FetchAdd(address, value);
}
void Prefetch(const void* /*address*/) {}

void Fence() { Perform(CurrentBlock(), 0); }
void StoreRelease(uint64_t* address, uint64_t value) {
  Fence();
  StoreRelaxed(address, value);
}

uint32_t FetchAdd(uint32_t* address, uint32_t value) {
  return std::atomic_ref(*address).fetch_add(value);
}
void Add(uint32_t* address, uint32_t value) { FetchAdd(address, value); }
void Add(uint64_t* address, uint64_t value) { std::atomic_ref(*address).fetch_add(value); }
void AddForPeers(uint32_t* address, uint32_t value) { Add(address, value); }
uint32_t FetchOr(uint32_t* address, uint32_t value) {
  return std::atomic_ref(*address).fetch_or(value);
}
void IncrementRelease(uint32_t* address) {
  Fence();
  FetchAdd(address, 1);
}

float Float16ToFloat(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
uint32_t PackFloat16(float low, float high) { return ToFloat16(low) | ToFloat16(high) << 16; }
uint32_t PackBfloat16(float low, float high) { return ToBfloat16(low) | ToBfloat16(high) << 16; }

uint32_t AddFloat16(uint32_t a, uint32_t b) {
  return PackFloat16(Float16ToFloat(a) + Float16ToFloat(b),
                     Float16ToFloat(a >> 16) + Float16ToFloat(b >> 16));
}
uint32_t AddBfloat16(uint32_t a, uint32_t b) {
  return PackBfloat16(std::bit_cast<float>(a << 16) + std::bit_cast<float>(b << 16),
                      std::bit_cast<float>(a & 0xffff0000) + std::bit_cast<float>(b & 0xffff0000));
}

}  // namespace allfold::gpu
