// The CPU benchmark, with ranks as processes. Under mpirun it times allfold and MPI; started alone
// it forks the ranks and times allfold.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <functional>
#include <optional>
#include <stdexcept>
#include <system_error>

#include "bench/cpu/mpi.h"
#include "bench/flags.h"
#include "bench/suite.h"
#include "bench/values.h"
#include "client/reference.h"

namespace allfold::bench {
namespace {

using Clock = std::chrono::steady_clock;
using AllReduce = std::function<void(const Case&, const void* input, void* output)>;
using client::Buffer, client::Join, client::Make;

constexpr size_t kBytesPerRun = size_t{16} << 20;
constexpr size_t kLeastCalls = 3;
constexpr size_t kMostCalls = 200;
constexpr const char* kTimeout = "30s";
constexpr std::chrono::seconds kCaseLimit(120);

struct Contender {
  std::string name;
  AllReduce all_reduce;
  Buffer input{};  // Without these it gets ordinary ones.
  Buffer output{};
};

// One rank's side of the harness. `control` lines the ranks up and collects their figures.
class Harness {
 public:
  Harness(allfold_comm* control, const Flags& flags)
      : control_(control),
        repeats_(flags.repeats),
        input_(Make<Buffer>(allfold_buffer_new, ALLFOLD_DEVICE_CPU, flags.sizes.back())),
        output_(Make<Buffer>(allfold_buffer_new, ALLFOLD_DEVICE_CPU, flags.sizes.back())) {}

  Result Measure(const Case& what, const Contender& contender) {
    const AllReduce& all_reduce = contender.all_reduce;
    void* input = allfold_buffer_get_data((contender.input ? contender.input : input_).get());
    void* output = allfold_buffer_get_data((contender.output ? contender.output : output_).get());
    const size_t calls = std::clamp(kBytesPerRun / what.bytes, kLeastCalls, kMostCalls);
    Fill(what, input);
    for (size_t call = 0; call < calls; ++call) all_reduce(what, input, output);

    std::memset(output, 0xff, what.bytes);
    std::vector<double> samples;
    for (int repeat = 0; repeat < repeats_; ++repeat) {
      Check(allfold_comm_barrier(control_, 0));
      const Clock::time_point start = Clock::now();
      for (size_t call = 0; call < calls; ++call) all_reduce(what, input, output);
      const std::chrono::duration<double, std::micro> time = Clock::now() - start;
      samples.push_back(Largest(time.count()) / static_cast<double>(calls));
    }
    if (const double wrong = Largest(FindWrong(what, output)); wrong >= 0) {
      throw std::runtime_error("element " + std::to_string(static_cast<size_t>(wrong)) +
                               " is wrong");
    }
    Result result;
    result.microseconds = Median(samples);
    return result;
  }

 private:
  void Fill(const Case& what, void* input) {
    ++seed_;
    const int rank = allfold_comm_get_rank(control_);
    const auto type = static_cast<reference::Type>(what.dtype);
    for (size_t i = 0; i < what.count(); ++i) {
      PutBits(type, Encode(type, Value(seed_, rank, i)), input, i);
    }
  }

  // The index of the first wrong element, or -1.
  double FindWrong(const Case& what, const void* output) const {
    const auto type = static_cast<reference::Type>(what.dtype);
    for (size_t i = 0; i < what.count(); ++i) {
      const double value = Decode(type, GetBits(type, output, i));
      if (value != SumOfValues(seed_, what.ranks, i)) return static_cast<double>(i);
    }
    return -1;
  }

  double Largest(double value) const {
    Check(allfold_comm_all_reduce(control_, &value, 1, ALLFOLD_DTYPE_FLOAT64, ALLFOLD_OP_MAX, 0,
                                  &value));
    return value;
  }

  allfold_comm* control_;
  int repeats_;
  Buffer input_;
  Buffer output_;
  uint32_t seed_ = 0;
};

// `ids` has one for the control communicator, then one for each tuning.
int RunRank(const Flags& flags, const std::vector<Tuning>& tunings,
            const std::vector<allfold_unique_id>& ids, int rank, int ranks, const Mpi* mpi) {
  const Comm control = Join(ids[0], rank, ranks, Tuning().Configure(ALLFOLD_DEVICE_CPU, kTimeout));
  std::vector<Comm> comms;
  std::vector<Contender> contenders;
  for (const Tuning& tuning : tunings) {
    comms.push_back(
        Join(ids[comms.size() + 1], rank, ranks, tuning.Configure(ALLFOLD_DEVICE_CPU, kTimeout)));
    contenders.push_back(
        {tuning.name, [comm = comms.back().get()](const Case& what, const void* in, void* out) {
           Check(
               allfold_comm_all_reduce(comm, in, what.count(), what.dtype, ALLFOLD_OP_SUM, 0, out));
         }});
    if (tuning.name != "allfold") continue;
    const auto symmetric = [&] {
      return Make<Buffer>(allfold_buffer_new_symmetric, comms.back().get(), flags.sizes.back());
    };
    contenders.push_back(
        {"allfold_symmetric", contenders.back().all_reduce, symmetric(), symmetric()});
  }
  if (mpi != nullptr && flags.Selects("mpi")) {
    contenders.push_back({"mpi", std::bind_front(&Mpi::AllReduce, mpi)});
    Suite::Describe("mpi", mpi->Version());
  }

  Harness harness(control.get(), flags);
  Suite suite(flags.json, /*silent=*/rank != 0);
  for (const allfold_dtype dtype : flags.dtypes) {
    for (const size_t bytes : flags.sizes) {
      const Case what = {Operation::kAllReduce, Mode::kCpu, dtype, ranks, 1, bytes};
      for (const Contender& contender : contenders) {
        suite.Add(what, contender.name, [&, what] {
          suite.Allow(kCaseLimit);
          return harness.Measure(what, contender);
        });
      }
    }
  }
  return suite.Run();
}

int Main(int argc, char** argv) {
  const std::optional<Flags> flags = ParseFlags(argc, argv, /*gpu=*/false);
  if (!flags) return 0;
  std::vector<std::string> known = {"allfold"};
  if (Mpi::Launched()) known.emplace_back("mpi");
  flags->RequireKnown(known);
  if (flags->ranks.size() != 1) throw std::invalid_argument("--ranks takes one count on the CPU");
  std::vector<Tuning> tunings = flags->tunings;
  if (flags->Selects("allfold")) tunings.insert(tunings.begin(), {"allfold", {}, false});
  std::vector<allfold_unique_id> ids(tunings.size() + 1);
  for (allfold_unique_id& id : ids) id = client::NewId();

  if (Mpi::Launched()) {
    const Mpi mpi;
    if (mpi.size() > kMaxRanks) throw std::invalid_argument("there are too many ranks to check");
    for (allfold_unique_id& id : ids) mpi.Broadcast(id);
    return RunRank(*flags, tunings, ids, mpi.rank(), mpi.size(), &mpi);
  }
  const int ranks = flags->ranks.front();
  for (int rank = 1; rank < ranks; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (child == 0) return RunRank(*flags, tunings, ids, rank, ranks, nullptr);
  }
  int result = RunRank(*flags, tunings, ids, 0, ranks, nullptr);
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) result = 1;
  }
  return result;
}

}  // namespace
}  // namespace allfold::bench

int main(int argc, char** argv) { return allfold::bench::Guard(allfold::bench::Main, argc, argv); }
