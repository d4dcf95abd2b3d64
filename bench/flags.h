// The command line that the GPU and CPU programs share.
#ifndef ALLFOLD_BENCH_FLAGS_H_
#define ALLFOLD_BENCH_FLAGS_H_

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "bench/case.h"

namespace allfold::bench {

// A contender that is allfold with some options set.
struct Tuning {
  // Everything but the length of the timeout is as shipped, unless `options` say otherwise.
  client::Config Configure(int device, const char* timeout) const;

  std::string name;
  client::Options options;
  bool staged = false;       // Graphs are captured outside a capture scope.
  std::string library = {};  // NOLINT(*-redundant-member-init): another build, for the GPU alone.
};

struct Flags {
  std::vector<int> ranks;
  std::vector<allfold_dtype> dtypes;
  std::vector<size_t> sizes;
  std::vector<std::string> contenders;  // Empty for all that are there.
  std::vector<Tuning> tunings;
  int repeats = 0;
  std::string json;

  // For the GPU alone.
  std::vector<Operation> operations;
  std::vector<Mode> modes;
  std::vector<size_t> rows;
  std::vector<size_t> widths;
  std::string nccl;
  std::string trace;

  // Whether --contenders selects `name`.
  bool Selects(const std::string& name) const;

  // Throws if --contenders has a name that is not in `known`.
  void RequireKnown(const std::vector<std::string>& known) const;
};

// Returns nothing after printing the help. Throws for bad flags.
std::optional<Flags> ParseFlags(int argc, char** argv, bool gpu);

// Calls `program`. If it throws, prints the message and returns 2.
int Guard(int (*program)(int, char**), int argc, char** argv);

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_FLAGS_H_
