#include "core/config/agreement.h"

#include <algorithm>

#include "core/call/arguments.h"
#include "core/config/options.h"

namespace allfold {
namespace {

constexpr size_t kMaxProblemSize = 4096;

std::string Rank(size_t rank) { return "rank " + std::to_string(rank); }

Error Mismatch(size_t rank, const std::string& message) {
  return {ErrorCode::kMismatch, message, static_cast<int>(rank)};
}

// The line of `lines` that holds `position`.
std::string LineAt(std::string_view lines, size_t position) {
  const size_t begin = lines.substr(0, position).rfind('\n') + 1;  // npos + 1 is 0.
  return std::string(lines.substr(begin, lines.find('\n', begin) - begin));
}

std::vector<int> SortMembers(const int32_t* ranks, size_t count, int world_size) {
  if (count == 0) throw Error(ErrorCode::kInvalidArgument, "the group's list of ranks is empty");
  if (ranks == nullptr) throw Error(ErrorCode::kInvalidArgument, "ranks is NULL");
  // A longer list has a fault by this point.
  std::vector<int> members(ranks, ranks + std::min<size_t>(count, world_size + 1));
  std::ranges::sort(members);
  for (const int member : members) CheckRank("the group's rank", member, world_size);
  if (const auto twice = std::ranges::adjacent_find(members); twice != members.end()) {
    throw Error(ErrorCode::kInvalidArgument, Rank(*twice) + " is repeated in the group's list");
  }
  return members;
}

}  // namespace

std::vector<std::string> GatherOrThrow(bootstrap::Channel& channel, std::string_view topic,
                                       const std::optional<Error>& problem,
                                       std::string_view bytes) {
  // The first byte is an error code, or 0.
  std::string note(1, problem ? static_cast<char>(problem->code()) : '\0');
  note += problem ? std::string_view(problem->what()).substr(0, kMaxProblemSize) : bytes;
  std::vector<std::string> notes = channel.AllGather(topic, note);
  if (problem) throw Blame(channel.rank(), *problem);
  for (int rank = 0; rank < channel.size(); ++rank) {
    const char code = notes[rank].at(0);
    notes[rank].erase(0, 1);
    if (code != 0) throw Blame(rank, Error(static_cast<ErrorCode>(code), notes[rank]));
  }
  return notes;
}

std::vector<std::string> AgreeOnSettings(bootstrap::Channel& channel, const Settings& settings,
                                         const std::optional<Error>& problem,
                                         const std::string& extra) {
  const std::vector<std::string> notes =
      GatherOrThrow(channel, "settings", problem, extra + AgreedOptions(settings));
  std::vector<std::string> extras;
  for (size_t rank = 0; rank < notes.size(); ++rank) {
    if (notes[rank].size() < extra.size())
      throw Mismatch(rank, Rank(rank) + " sent malformed settings");
    extras.push_back(notes[rank].substr(0, extra.size()));
    const std::string_view first = std::string_view(notes[0]).substr(extra.size());
    const std::string_view options = std::string_view(notes[rank]).substr(extra.size());
    if (options == first) continue;
    const size_t position = std::ranges::mismatch(first, options).in1 - first.begin();
    throw Mismatch(rank, Rank(rank) + " has " + LineAt(options, position) + " while rank 0 has " +
                             LineAt(first, position) + "; all ranks must agree on this option");
  }
  return extras;
}

std::vector<int> AgreeOnMembers(bootstrap::Channel& channel, const int32_t* ranks, size_t count) {
  std::vector<int> members;
  std::optional<Error> problem;
  try {
    members = SortMembers(ranks, count, channel.size());
  } catch (const Error& error) {
    problem = error;
  }
  std::string list;
  for (const int member : members) list += (list.empty() ? "" : ", ") + std::to_string(member);
  const std::vector<std::string> lists = GatherOrThrow(channel, "making a group", problem, list);
  for (size_t rank = 1; rank < lists.size(); ++rank) {
    if (lists[rank] == lists[0]) continue;
    throw Mismatch(rank, Rank(rank) + " asked for the group [" + lists[rank] +
                             "] while rank 0 asked for [" + lists[0] +
                             "]; every rank of the parent must pass the same list");
  }
  return members;
}

}  // namespace allfold
