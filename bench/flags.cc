#include "bench/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <functional>
#include <set>
#include <stdexcept>

#include "bench/values.h"
#include "cli/names.h"
#include "core/base/parse.h"

namespace allfold::bench {
namespace {

using Items = std::vector<std::string>;

constexpr const char* kGpuContenders =
    "empty,copy,allfold,allfold_staged,allfold_registered,allfold_unfused,allfold_one_shot,"
    "allfold_two_shot,allfold_chunked,vllm,trtllm,sglang,nccl,nccl_symmetric";

// Without the spaces around each item.
Items Split(const std::string& text) {
  Items items = CLI::detail::split(text, ',');
  for (std::string& item : items) CLI::detail::trim(item);
  return items;
}

// Gives `set` the items of `initial`, and then those of the flag if it is there.
CLI::Option* AddList(CLI::App& app, const std::string& name, const std::string& help,
                     const std::string& initial, const std::function<void(const Items&)>& set) {
  if (!initial.empty()) set(Split(initial));
  const auto read = [set](const std::string& text) { set(Split(text)); };
  return app.add_option_function<std::string>(name, read, help)
      ->type_name("LIST")
      ->default_str(initial);
}

template <typename T>
void AddNumbers(CLI::App& app, const std::string& name, const std::string& help,
                const std::string& initial, size_t least, size_t most, std::vector<T>& numbers) {
  const auto refusal = [=](const std::string& item) {
    return std::invalid_argument(name + " takes numbers from " + std::to_string(least) + " to " +
                                 std::to_string(most) + ", not '" + item + "'");
  };
  AddList(app, name, help, initial, [=, &numbers](const Items& items) {
    numbers.clear();
    for (const std::string& item : items) {
      const uint64_t number = ParseInteger(item).value_or(0);
      if (number < least || number > most) throw refusal(item);
      numbers.push_back(number);
    }
  });
}

template <typename T>
void AddChoices(CLI::App& app, const std::string& name, const std::vector<T>& choices,
                std::vector<T>& chosen, const std::string& help = "",
                std::optional<T> on_request = std::nullopt) {
  std::string all;
  for (const T choice : choices) {
    if (choice != on_request) all += (all.empty() ? "" : ",") + Name(choice);
  }
  AddList(app, name, help, all, [choices, &chosen](const Items& items) {
    chosen.clear();
    for (const std::string& item : items) {
      const auto found =
          std::ranges::find_if(choices, [&](T one) { return Name(one) == ParseWord(item); });
      if (found == choices.end()) throw std::invalid_argument("unknown '" + item + "'; see --help");
      chosen.push_back(*found);
    }
  });
}

size_t ParseSize(const std::string& text) {
  const uint64_t size = cli::ParseSize(text);
  // The peers' kernels take whole 16-byte vectors, and index them with an int.
  if (size > 0 && size <= 256 << 20 && size % 16 == 0) return size;
  throw std::invalid_argument("'" + text + "' is not a size: give a multiple of 16 up to 256M");
}

// Each item is a size ("384K") or a range that doubles ("1K:64M"). The result is sorted.
std::vector<size_t> ParseSizes(const Items& items) {
  std::set<size_t> sizes;
  for (const std::string& item : items) {
    const size_t first = ParseSize(item.substr(0, item.find(':')));
    const size_t last = ParseSize(item.substr(item.find(':') + 1));
    if (last < first) throw std::invalid_argument("the range " + item + " is empty");
    for (size_t size = first; size <= last; size *= 2) sizes.insert(size);
  }
  return {sizes.begin(), sizes.end()};
}

Tuning ParseTuning(const std::string& text, bool gpu) {
  const size_t colon = text.find(':');
  if (colon == 0 || colon == std::string::npos || text.find('/') < colon) {
    throw std::invalid_argument("--variant takes NAME:OPTION=VALUE,..., not '" + text + "'");
  }
  Tuning tuning;
  tuning.name = "allfold_" + std::string(Trim(text.substr(0, colon)));
  for (const std::string& item : Split(text.substr(colon + 1))) {
    const size_t equals = item.find('=');
    if (ParseWord(item) == "staged") {
      tuning.staged = true;
    } else if (equals == std::string::npos) {
      throw std::invalid_argument("--variant takes OPTION=VALUE, not '" + item + "'");
    } else if (gpu && ParseWord(item.substr(0, equals)) == "library") {
      tuning.library = Trim(std::string_view(item).substr(equals + 1));
      if (tuning.library.empty()) throw std::invalid_argument("--variant's library needs a path");
    } else {
      tuning.options.emplace_back(item.substr(0, equals), item.substr(equals + 1));
    }
  }
  return tuning;
}

// A flag may be cut short, as long as it is the start of only one. Reversed, as CLI11 wants them.
Items Arguments(CLI::App& app, int argc, char** argv) {
  Items words(std::reverse_iterator(argv + argc), std::reverse_iterator(argv + 1));
  for (std::string& word : words) {
    const std::string start = word.substr(0, word.find('='));
    const auto found =
        app.get_options([&](CLI::Option* one) { return one->get_name().starts_with(start); });
    if (found.size() != 1) continue;
    if (word == start + "=") throw std::invalid_argument(start + " needs a value");
    word.replace(0, start.size(), found.front()->get_name());
  }
  return words;
}

}  // namespace

client::Config Tuning::Configure(int device, const char* timeout) const {
  client::Options all = options;
  all.insert(all.begin(), {"timeout", timeout});
  return client::NewConfig(all, device);
}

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
  Flags flags;
  CLI::App app("Times allfold and its peers. A LIST is separated by commas.");
  app.option_defaults()->take_last();
  AddNumbers(app, "--ranks", gpu ? "Rank counts" : "One count, unless mpirun starts the ranks",
             gpu ? "2,4,8" : "2", 2, gpu ? 8 : kMaxRanks, flags.ranks);
  AddChoices(app, "--types", {ALLFOLD_DTYPE_BFLOAT16, ALLFOLD_DTYPE_FLOAT32}, flags.dtypes);
  AddList(app, "--sizes", "Bytes for each rank, as 384K or as a range that doubles",
          gpu ? "1K:64M" : "1K:16M", [&](const Items& items) { flags.sizes = ParseSizes(items); });
  AddList(app, "--contenders", gpu ? kGpuContenders : "allfold,mpi", "", [&](const Items& items) {
    for (const std::string& item : items) flags.contenders.push_back(ParseWord(item));
  });
  app.add_option("--variant",
                 "NAME:OPTION=VALUE,... adds the contender allfold_NAME, with these options. "
                 "Repeatable. The item 'staged' captures its graphs outside a capture scope, and "
                 "on the GPU library=PATH names another build of liballfold.so.1")
      ->take_all()
      ->each([&](const std::string& text) { flags.tunings.push_back(ParseTuning(text, gpu)); });
  std::vector<int> repeats;
  AddNumbers(app, "--repeats", "Timed runs of each case, of which the median counts", "7", 1, 1000,
             repeats);
  app.add_option("--json", flags.json, "A file for the results, in Google Benchmark's format");
  if (gpu) {
    AddChoices(app, "--operations", {Operation::kAllReduce, Operation::kRmsNorm}, flags.operations);
    AddChoices<Mode>(app, "--modes",
                     {Mode::kGraph, Mode::kAfterKernel, Mode::kEager, Mode::kHostTime,
                      Mode::kHostMemory, Mode::kModel},
                     flags.modes, "Or 'model' alone, which needs CUPTI, and on one GPU MPS",
                     Mode::kModel);
    AddNumbers(app, "--rows", "Of rms_norm", "1,2,4,8,16,32,64,128", 1, 4096, flags.rows);
    AddNumbers(app, "--widths", "Of rms_norm", "4096,8192", 256, 8192, flags.widths);
    app.add_option("--nccl", flags.nccl, "The libnccl.so.2 to compare with");
    app.add_option("--trace", flags.trace, "A file for Perfetto. Needs libcupti.so");
  }
  try {
    app.parse(Arguments(app, argc, argv));
  } catch (const CLI::CallForHelp&) {
    std::fputs(app.help().c_str(), stdout);
    return std::nullopt;
  }
  flags.repeats = repeats.at(0);
  if (std::ranges::any_of(flags.widths, [](size_t width) { return width % 256 != 0; })) {
    throw std::invalid_argument("--widths takes multiples of 256");
  }
  if (flags.modes.size() > 1 && std::ranges::count(flags.modes, Mode::kModel) > 0) {
    throw std::invalid_argument("--modes takes 'model' alone, as its ranks are processes");
  }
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
