// What happens in one random fault round. It follows from the round's number and the layout alone,
// so every rank draws the same plan, and a round can be repeated. Ranks are the layout's.
#ifndef ALLFOLD_TESTS_MULTIRANK_FAULT_PLAN_H_
#define ALLFOLD_TESTS_MULTIRANK_FAULT_PLAN_H_

#include <allfold.h>

#include <cstdint>
#include <string>
#include <vector>

#include "tests/support/scenario.h"

namespace allfold::multirank {

enum class Fault : uint8_t {
  kNone,
  kKill,
  kExit,      // Without freeing.
  kFree,      // Before the others have finished.
  kAbort,     // From another thread.
  kMismatch,  // Makes another call than the rest.
  kLate,      // Runs, but makes no call until the others have given up on it.
  kStop,      // For good.
  kHiccup,    // Stops for a moment, and then aborts.
  kNap,       // Stops, and wakes while the survivors gather.
  kSleep,     // Stops, and wakes when they have gone on.
};

struct FaultTraits {
  const char* name;
  bool needs_process;  // It would hit the other ranks of a process too.
  bool silent;         // Only a timeout reveals it.
  bool sudden;         // It strikes at any instant, and not between two calls.
  bool survives;       // The rank must be among the survivors.
  allfold_error_code code;
  int first_weight;   // As the fault that fails the communicator,
  int second_weight;  // and as one that strikes while the survivors gather.
};
const FaultTraits& TraitsOf(Fault fault);

struct Blow {
  const FaultTraits* operator->() const { return &TraitsOf(fault); }

  Fault fault = Fault::kNone;
  int victim = ALLFOLD_RANK_NONE;
  double delay = 0;  // Seconds until a sudden fault.
  double wake = 0;   // Of a nap: the part of the survivors' timeout that it lasts into.
};

// Where the communicator that fails comes from, and what its ranks do until it does.
enum class Origin : uint8_t { kJoined, kGroup, kSurvivors };
enum class Activity : uint8_t { kCalls, kRestarts, kGroups, kJoining };

struct FaultPlan {
  FaultPlan(const Layout& layout, int round);

  // A rank that no fault keeps from the survivors.
  bool IsHealthy(int rank) const;
  std::string Describe() const;

  Origin origin = Origin::kJoined;
  Activity activity = Activity::kCalls;
  std::vector<int32_t> members;  // Ascending.
  Blow first;
  Blow second;
  int step = 0;              // Of the activity, at which a fault that is not sudden strikes.
  bool frees_early = false;  // Survivors free the failed communicator as soon as they can.
};

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_MULTIRANK_FAULT_PLAN_H_
