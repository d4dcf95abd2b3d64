// The processes that this one descends from, as /proc shows them. They tell what a launcher's
// variables leave open: which of two jobs a rank belongs to, and which of two launchers is inside.
#ifndef ALLFOLD_CORE_BOOTSTRAP_ANCESTRY_H_
#define ALLFOLD_CORE_BOOTSTRAP_ANCESTRY_H_

#include <string>
#include <vector>

namespace allfold::bootstrap {

struct Ancestor {
  std::string pid;
  std::string name;      // Of its program, cut to 15 bytes.
  std::string identity;  // Unlike that of any other process on this machine.

  // Whether it was started with this variable at this value. False if that is hidden.
  bool StartedWith(const std::string& variable, const std::string& value) const;
};

// The parent first, and as far as they can be seen.
std::vector<Ancestor> Ancestors();

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_ANCESTRY_H_
