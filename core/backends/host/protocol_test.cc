// The ranks are threads on one heap block, since ThreadSanitizer cannot see that separate mappings
// are the same memory. The slots are tiny, so that small calls take many rounds.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/backends/host/collectives.h"
#include "core/backends/host/exchange.h"
#include "core/backends/host/ring.h"
#include "tests/support/reference.h"

namespace allfold::host {
namespace {

using reference::Bytes;
using reference::Mix;
using reference::Type;
using std::chrono::milliseconds;

struct Rank {
  Rank(std::byte* memory, const Exchange::Options& options)
      : waits(options.layout.world_size), exchange(memory, options, settings, health, waits) {
    settings.timeout = std::chrono::seconds(60);
  }

  void Run(const Call& call, Algorithm algorithm = Algorithm::kOneShot) {
    RunCollective(exchange, BestIsa(), call, algorithm);
  }

  Settings settings;
  Health health;
  messages::WaitTimes waits;
  Exchange exchange;
};

struct World {
  int size = 2;
  bool spin = false;
  uint32_t first_epoch = 0;
};

// Returns what each rank threw.
std::vector<std::optional<Error>> RunRanks(const World& world,
                                           const std::function<void(int, Rank&)>& body) {
  struct alignas(kLineBytes) Line {
    std::array<std::byte, kLineBytes> bytes;
  };
  const Layout layout = {.world_size = world.size, .slot_bytes = (1 + 2 * world.size) * kLineBytes};
  std::vector<Line> memory(layout.TotalBytes() / kLineBytes);
  std::vector<std::optional<Error>> errors(world.size);
  std::vector<std::thread> threads;
  threads.reserve(world.size);
  for (int r = 0; r < world.size; ++r) {
    threads.emplace_back([&, r] {
      Rank rank(reinterpret_cast<std::byte*>(memory.data()),
                {layout, r, world.first_epoch, world.spin});
      try {
        body(r, rank);
      } catch (const Error& error) {
        errors[r] = error;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

void ExpectSuccess(const std::vector<std::optional<Error>>& errors) {
  for (const auto& error : errors) EXPECT_FALSE(error) << error->what();
}

void ExpectError(const std::optional<Error>& error, ErrorCode code, int rank) {
  ASSERT_TRUE(error);
  EXPECT_EQ(error->code(), code) << error->what();
  EXPECT_EQ(error->rank(), rank) << error->what();
}

Bytes Slice(const Bytes& bytes, size_t begin, size_t size) {
  return {bytes.data() + begin, bytes.data() + begin + size};
}

// A random call, with every rank's input and result.
struct Case {
  Case(uint64_t seed, int size) {
    auto next = [state = Mix(seed)](uint64_t limit) mutable { return Mix(++state) % limit; };
    shape.collective = static_cast<Collective>(next(kCollectives.size()));
    shape.dtype = kDTypes.at(next(kDTypes.size())).dtype;
    shape.count = next(2 + next(1 + 1200 / SizeOf(shape.dtype)));
    in_place = next(2) == 0 && shape.traits().in_place;
    if (Is(Collective::kReduce) || Is(Collective::kAllReduce) || Is(Collective::kReduceScatter)) {
      const auto ops = reference::OpsOf(type());
      shape.op = static_cast<ReduceOp>(ops[next(ops.size())]);
    }
    if (Is(Collective::kReduce) || Is(Collective::kAllReduce) ||
        Is(Collective::kAllReduceRmsNorm)) {
      algorithm = static_cast<Algorithm>(next(3));
      shape.count *= 1 + next(std::min(size, 4));
    }
    if (shape.traits().from_root || shape.traits().to_root)
      shape.root = static_cast<int>(next(size));
    if (Is(Collective::kBarrier) || shape.traits().by_messages) shape.count = 0;
    if (Is(Collective::kAllToAllTranspose)) {
      shape.columns = 1 + next(50);
      shape.count = shape.count / shape.columns * shape.columns * size;
    }
    if (Is(Collective::kAllReduceRmsNorm)) {
      shape.dtype = std::array{DType::kFloat16, DType::kBfloat16, DType::kFloat32}[next(3)];
      shape.columns = 1 + next(100);
      shape.count -= shape.count % shape.columns;
      residual = reference::Generate(type(), shape.count, kFlavour, seed, size);
      weight = reference::Generate(type(), shape.columns, kFlavour, seed, size + 1);
    }
    inputs = reference::GenerateAll(type(), InputBytes(shape, size) / SizeOf(shape.dtype), kFlavour,
                                    seed, size);
    reduced = reference::Reduce(inputs, type(), static_cast<reference::Op>(shape.op));
  }

  bool Is(Collective collective) const { return shape.collective == collective; }
  Type type() const { return static_cast<Type>(shape.dtype); }
  size_t bytes() const { return shape.count * SizeOf(shape.dtype); }

  Bytes Expected(int rank) const {
    if ((Is(Collective::kReduce) || Is(Collective::kGather)) && rank != shape.root) return {};
    if (Is(Collective::kScatter)) return Slice(inputs[shape.root], rank * bytes(), bytes());
    if (Is(Collective::kReduceScatter)) return Slice(reduced, rank * bytes(), bytes());
    if (Is(Collective::kBroadcast)) return inputs[shape.root];
    if (Is(Collective::kAllReduceRmsNorm)) {
      return reference::AddRmsNorm(reduced, residual, weight, type(), kEpsilon).output;
    }
    const bool gather = Is(Collective::kAllGather) || Is(Collective::kGather);
    const bool transpose = Is(Collective::kAllToAllTranspose);
    if (!gather && !transpose && !Is(Collective::kAllToAll)) return reduced;
    const size_t row = transpose ? shape.columns * SizeOf(shape.dtype) : bytes();
    const size_t part = transpose ? bytes() / inputs.size() : bytes();
    Bytes expected;
    for (size_t at = 0; at < part; at += row) {
      for (const Bytes& input : inputs) {
        const uint8_t* from = input.data() + (gather ? 0 : rank * part) + at;
        expected.insert(expected.end(), from, from + row);
      }
    }
    return expected;
  }

  // Returns what is wrong with the result.
  std::string Run(int r, Rank& rank) const {
    const Bytes expected = Expected(r);
    Bytes input = inputs[r];
    Bytes output(expected.size(), 0xa5);
    Bytes residual_output(residual.size());
    Call call = {shape,
                 input.data(),
                 output.data(),
                 {residual.data(), weight.data(), residual_output.data(), kEpsilon}};
    if (!shape.Receives(r)) {
      call.output = nullptr;
    } else if (in_place && (Is(Collective::kAllGather) || Is(Collective::kGather))) {
      call.input =
          std::copy_backward(input.begin(), input.end(), output.data() + (r + 1) * bytes());
    } else if (in_place) {
      call.output = input.data() + (shape.traits().scatters ? r * bytes() : 0);
    }
    if (!shape.Sends(r)) call.input = nullptr;
    rank.Run(call, algorithm);
    return reference::Difference(call.output, expected.data(),
                                 expected.size() / SizeOf(shape.dtype), type());
  }

  static constexpr auto kFlavour = reference::Flavour::kCancelling;
  static constexpr float kEpsilon = 1e-6F;

  Shape shape;
  Algorithm algorithm = Algorithm::kOneShot;
  bool in_place = false;
  std::vector<Bytes> inputs;
  Bytes residual;
  Bytes weight;
  Bytes reduced;
};

TEST(ProtocolTest, RandomCallsWithSkewAcrossTheWrapAround) {
  for (const World world : {World{1}, World{2, true}, World{2, false, ~0U - 40},
                            World{3, true, ~0U}, World{8, false, ~0U - 41}, World{64, false, 1}}) {
    const int calls = world.size == 64 ? 14 : 800 / world.size;
    std::vector<Case> cases;
    cases.reserve(calls);
    for (int i = 0; i < calls; ++i) cases.emplace_back(world.size * 1000 + i, world.size);
    ExpectSuccess(RunRanks(world, [&](int r, Rank& rank) {
      for (int i = 0; i < calls; ++i) {
        const uint64_t luck = Mix(i * 64 + r);
        if (luck % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(luck % 300));
        EXPECT_EQ(cases[i].Run(r, rank), "")
            << "call " << i << " on rank " << r << " of " << world.size;
      }
    }));
  }
}

TEST(ProtocolTest, AnyDisagreementFailsEveryRank) {
  const Shape usual = {.collective = Collective::kAllReduce, .dtype = DType::kInt32, .count = 500};
  std::vector<Shape> odd(6, usual);
  odd[0].collective = Collective::kBroadcast;
  odd[1].dtype = DType::kFloat32;
  odd[2].op = ReduceOp::kMax;
  odd[3].count = 499;
  odd[4].count = 0;
  for (size_t i = 0; i < odd.size(); ++i) {
    const auto errors = RunRanks({.size = 3}, [&](int r, Rank& rank) {
      std::vector<int32_t> data(usual.count);
      rank.Run({r == 1 ? odd[i] : usual, data.data(), data.data()},
               r == 1 && i == 5 ? Algorithm::kTwoShot : Algorithm::kOneShot);
    });
    for (const auto& error : errors) ExpectError(error, ErrorCode::kMismatch, i == 5 ? kNoRank : 1);
  }
}

// Each end sleeps whenever it is stuck, and with no limit, so a lost wake-up is a hang.
TEST(ProtocolTest, ARingDeliversEverySizeInOrder) {
  struct alignas(kLineBytes) Shared {
    std::array<std::byte, Ring::kMinBytes> memory;
    std::array<Doorbell, 2> bells;
  };
  const auto shared = std::make_unique<Shared>();
  ExpectSuccess(RunRanks({}, [&](int r, Rank& /*rank*/) {
    Ring ring(shared->memory.data(), shared->memory.size(), shared->bells.at(1 - r));
    for (uint64_t number = 0; number < 2000; ++number) {
      // Runs of small messages use up the cells, and large ones the area.
      const size_t size = number % 200 < 100 ? number % 40 : Mix(number) % 20'000 >> number % 9;
      const Bytes sent = reference::Generate(Type::kUint8, size, {}, number);
      Bytes data = r == 0 ? sent : Bytes(size, 0xa5);
      const Message message = {.data = reinterpret_cast<std::byte*>(data.data()),
                               .bytes = size,
                               .dtype = DType::kUint8,
                               .peer = 1 - r,
                               .outgoing = r == 0,
                               .signature = {number, size}};
      for (auto flow = messages::Flow::kMoved; flow != messages::Flow::kDone;) {
        const uint32_t ticket = shared->bells.at(r).Arm();
        EXPECT_TRUE(r == 0 || ring.Peek().value_or(message.signature) == message.signature);
        flow = r == 0 ? ring.Write(message) : ring.Read(message);
        if (flow == messages::Flow::kStuck) shared->bells.at(r).Sleep(ticket, std::nullopt);
      }
      EXPECT_TRUE(data == sent) << "message " << number;
    }
  }));
}

TEST(ProtocolTest, TimeoutNamesTheMissingRank) {
  // Untouched memory must not pass for a post, whatever the first epoch.
  for (const uint32_t first_epoch : {0U, 1U, ~0U}) {
    const auto errors = RunRanks({2, true, first_epoch}, [](int r, Rank& rank) {
      rank.settings.timeout = milliseconds(30);
      if (r == 0) rank.Run({});
    });
    ExpectError(errors[0], ErrorCode::kTimeout, 1);
  }
}

TEST(ProtocolTest, InterruptEndsAWaitAndFailsHealth) {
  const auto errors = RunRanks({}, [](int r, Rank& rank) {
    if (r == 0) return;
    rank.settings.interrupted = [polls = 0]() mutable { return ++polls == 2; };
    EXPECT_THROW(rank.Run({}), Error);
    rank.health.Check();
  });
  ExpectError(errors[1], ErrorCode::kAborted, 1);
}

TEST(ProtocolTest, FailureEndsAWaitWithTheFirstCause) {
  const auto errors = RunRanks({}, [](int r, Rank& rank) {
    if (r == 1) return;
    const std::jthread watcher([&] {
      std::this_thread::sleep_for(milliseconds(5));
      rank.health.Fail({ErrorCode::kPeerLost, "rank 1 died", 1});
    });
    rank.Run({});
  });
  ExpectError(errors[0], ErrorCode::kPeerLost, 1);
}

// Rank 0 is the root of a broadcast that rank 1 reads in place, and gives up before that is done.
TEST(ProtocolTest, ARankThatQuitsFailsThoseThatWereReadingItsBuffer) {
  struct SlowReader : Windows {
    std::optional<Place> Find(const std::byte* data, size_t /*bytes*/) const override {
      return Place{.offset = reinterpret_cast<uintptr_t>(data)};
    }
    const std::byte* Resolve(int /*peer*/, const Place& place) const override {
      reading = true;
      overwritten.wait(false);
      return std::bit_cast<const std::byte*>(place.offset);
    }
    mutable std::atomic<bool> reading = false;
    std::atomic<bool> overwritten = false;
  } windows;
  std::array<Bytes, 2> data = {Bytes(1 << 16, 1), Bytes(1 << 16, 0xa5)};
  const auto errors = RunRanks({}, [&](int r, Rank& rank) {
    const Call call = {{.collective = Collective::kBroadcast, .count = data[r].size()},
                       r == 0 ? data[r].data() : nullptr,
                       data[r].data()};
    if (r == 1) {
      RunCollective(rank.exchange, BestIsa(), call, Algorithm::kOneShot, &windows);
      return;
    }
    rank.settings.interrupted = [&] { return windows.reading.load(); };
    EXPECT_THROW(RunCollective(rank.exchange, BestIsa(), call, Algorithm::kOneShot, &windows),
                 Error);
    std::ranges::fill(data[r], 2);
    windows.overwritten = true;
    windows.overwritten.notify_all();
  });
  ExpectError(errors[1], ErrorCode::kPeerLost, 0);
}

TEST(ProtocolTest, DataThatArrivedOutlivesItsSender) {
  std::atomic<bool> waiting = false;
  std::atomic<bool> left = false;
  ExpectSuccess(RunRanks({}, [&](int r, Rank& rank) {
    // Holds rank 0 inside its wait while rank 1 makes the whole call and is reported lost.
    rank.settings.interrupted = [&] {
      waiting = true;
      waiting.notify_all();
      left.wait(false);
      rank.health.Fail({ErrorCode::kPeerLost, "rank 1 left", 1});
      return false;
    };
    if (r == 1) waiting.wait(false);
    int32_t value = 20 + r;
    rank.Run({{.collective = Collective::kAllReduce, .dtype = DType::kInt32, .count = 1},
              &value,
              &value});
    EXPECT_EQ(value, 41);
    left = true;
    left.notify_all();
  }));
}

}  // namespace
}  // namespace allfold::host
