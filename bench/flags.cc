#include "bench/flags.h"

#include <getopt.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <initializer_list>
#include <map>
#include <sstream>
#include <stdexcept>

#include "bench/values.h"

namespace allfold::bench {
namespace {

constexpr const char* kHelp = R"(Times allfold and its peers. A LIST is separated by commas.

  --ranks LIST        rank counts (GPU: 2,4,8; CPU: one count, 2, or what mpirun started)
  --types LIST        bfloat16,float32
  --sizes LIST        bytes for each rank, as 384K or as a range that doubles (1K:64M; CPU: 1K:16M)
  --contenders LIST   all that are there, by default
                      GPU: empty,copy,allfold,allfold_staged,allfold_unfused,vllm,trtllm,nccl
                      CPU: allfold,mpi
  --variant NAME:OPTION=VALUE,...
                      adds the contender allfold_NAME, with these options. Repeatable. The item
                      "staged" captures its graphs outside a capture scope
  --repeats N         timed runs of each case, of which the median counts (7)
  --json FILE         writes the results in Google Benchmark's format
)";

constexpr const char* kGpuHelp = R"(  --operations LIST   all_reduce,rms_norm
  --modes LIST        graph,after_kernel,eager,host_time
  --rows LIST         of rms_norm (1,2,4,8,16)
  --widths LIST       of rms_norm (4096,8192)
  --nccl FILE         the libnccl.so.2 to compare with
  --trace FILE        writes each kernel's start and end, for Perfetto. Needs libcupti.so
)";

std::vector<std::string> Split(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream stream(text);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

template <typename T>
std::vector<T> Numbers(const std::string& flag, const std::string& text, T least, T most) {
  std::vector<T> numbers;
  for (const std::string& item : Split(text)) {
    T number = 0;
    const char* end = item.data() + item.size();
    if (std::from_chars(item.data(), end, number).ptr != end || number < least || number > most) {
      std::ostringstream message;
      message << "--" << flag << " takes numbers from " << least << " to " << most << ", not '"
              << item << "'";
      throw std::invalid_argument(message.str());
    }
    numbers.push_back(number);
  }
  return numbers;
}

// All of `choices` when `text` is empty.
template <typename T>
std::vector<T> Choose(const std::string& text, std::initializer_list<T> choices) {
  if (text.empty()) return choices;
  std::vector<T> chosen;
  for (const std::string& item : Split(text)) {
    const auto found = std::ranges::find_if(choices, [&](T value) { return Name(value) == item; });
    if (found == choices.end()) throw std::invalid_argument("unknown '" + item + "'; see --help");
    chosen.push_back(*found);
  }
  return chosen;
}

Tuning ParseTuning(const std::string& text) {
  const size_t colon = text.find(':');
  if (colon == 0 || colon == std::string::npos || text.find('/') < colon) {
    throw std::invalid_argument("--variant takes NAME:OPTION=VALUE,..., not '" + text + "'");
  }
  Tuning tuning;
  tuning.name = "allfold_" + text.substr(0, colon);
  for (const std::string& item : Split(text.substr(colon + 1))) {
    const size_t equals = item.find('=');
    if (item == "staged") {
      tuning.staged = true;
    } else if (equals == std::string::npos) {
      throw std::invalid_argument("--variant takes OPTION=VALUE, not '" + item + "'");
    } else {
      tuning.options.emplace_back(item.substr(0, equals), item.substr(equals + 1));
    }
  }
  return tuning;
}

}  // namespace

bool Flags::Selects(const std::string& name) const {
  return contenders.empty() || std::ranges::count(contenders, name) > 0;
}

void Flags::RequireKnown(const std::vector<std::string>& known) const {
  for (const std::string& name : contenders) {
    if (std::ranges::count(known, name) > 0) continue;
    std::string message = "there is no contender '" + name + "' here, only";
    for (const std::string& other : known) message += " " + other;
    throw std::invalid_argument(message);
  }
}

std::optional<Flags> ParseFlags(int argc, char** argv, bool gpu) {
  std::vector<const char*> names = {"ranks",   "types",   "sizes", "contenders",
                                    "variant", "repeats", "json"};
  if (gpu) names.insert(names.end(), {"operations", "modes", "rows", "widths", "nccl", "trace"});
  std::vector<option> options = {{"help", no_argument, nullptr, 'h'}};
  for (const char* name : names) options.push_back({name, required_argument, nullptr, 0});
  options.push_back({});

  Flags flags;
  std::map<std::string, std::string> given = {{"ranks", gpu ? "2,4,8" : "2"},
                                              {"sizes", gpu ? "1K:64M" : "1K:16M"},
                                              {"rows", "1,2,4,8,16"},
                                              {"widths", "4096,8192"},
                                              {"repeats", "7"}};
  int index = 0;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is no other thread yet.
  for (int code = 0; (code = getopt_long(argc, argv, "h", options.data(), &index)) != -1;) {
    if (code == 'h') {
      std::printf("%s%s", kHelp, gpu ? kGpuHelp : "");
      return std::nullopt;
    }
    if (code != 0) throw std::invalid_argument("see --help");
    const std::string name = options[index].name;
    if (*optarg == '\0') throw std::invalid_argument("--" + name + " needs a value");
    if (name == "variant") flags.tunings.push_back(ParseTuning(optarg));
    given[name] = optarg;
  }
  if (optind < argc) throw std::invalid_argument("unexpected '" + std::string(argv[optind]) + "'");

  flags.ranks = Numbers("ranks", given["ranks"], 2, gpu ? 8 : kMaxRanks);
  flags.dtypes = Choose(given["types"], {ALLFOLD_DTYPE_BFLOAT16, ALLFOLD_DTYPE_FLOAT32});
  flags.sizes = ParseSizes(Split(given["sizes"]));
  flags.contenders = Split(given["contenders"]);
  flags.repeats = Numbers("repeats", given["repeats"], 1, 1000).front();
  flags.json = given["json"];
  flags.operations = Choose(given["operations"], {Operation::kAllReduce, Operation::kRmsNorm});
  flags.modes =
      Choose(given["modes"], {Mode::kGraph, Mode::kAfterKernel, Mode::kEager, Mode::kHostTime});
  flags.rows = Numbers<size_t>("rows", given["rows"], 1, 4096);
  flags.widths = Numbers<size_t>("widths", given["widths"], 256, 8192);
  if (std::ranges::any_of(flags.widths, [](size_t width) { return width % 256 != 0; })) {
    throw std::invalid_argument("--widths takes multiples of 256");
  }
  flags.nccl = given["nccl"];
  flags.trace = given["trace"];
  return flags;
}

int Guard(int (*program)(int, char**), int argc, char** argv) {
  try {
    return program(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.what());
    return 2;
  }
}

}  // namespace allfold::bench
