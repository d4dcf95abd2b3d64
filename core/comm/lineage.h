// How a communicator descends from a join, through groups and survivors.
#ifndef ALLFOLD_CORE_COMM_LINEAGE_H_
#define ALLFOLD_CORE_COMM_LINEAGE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace allfold {

class Communicator;

// The const methods are thread-safe.
class Lineage {
 public:
  struct Descendant {
    std::string name;  // The same on all its ranks, and no other communicator's.
    std::shared_ptr<Communicator> communicator;
  };

  Lineage() = default;
  explicit Lineage(int world_size);  // Of a join.

  // All ranks call these in the same order, members of the group or not.
  Lineage NextGroup(const std::vector<int>& members);
  Lineage NextSuccessor(const std::vector<int>& members);

  // Makes `communicator`, whose lineage this is, known to its ancestors until it is freed.
  void Enroll(const std::shared_ptr<Communicator>& communicator) const;

  // Those of this rank that are not freed, at any depth, sorted by name.
  std::vector<Descendant> Descendants() const;

  // These throw kInvalidArgument.
  int ParentRank(int rank) const;
  int Translate(int rank, const Lineage& other) const;

 private:
  struct Family;

  Lineage Child(const std::string& step, const std::vector<int>& members) const;

  std::shared_ptr<Family> family_;
  std::string name_;  // Each ancestor's name is a prefix of it.
  std::vector<int> parent_ranks_;
  std::vector<int> join_ranks_;
  uint64_t groups_ = 0;
  uint64_t successors_ = 0;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_LINEAGE_H_
