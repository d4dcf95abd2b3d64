#include "core/config/agreement.h"

#include <algorithm>

#include "core/base/parse.h"
#include "core/bootstrap/majority.h"
#include "core/call/arguments.h"
#include "core/config/options.h"

namespace allfold {
namespace {

using bootstrap::Dissent;
using bootstrap::FindDissent;
using Views = std::vector<std::optional<std::string_view>>;

constexpr size_t kMaxQuote = 1024;

std::string Rank(size_t rank) { return "rank " + std::to_string(rank); }

// Throws if the ranks' views differ. `verb` comes before a view, and `close` after it.
void CheckSame(const bootstrap::Channel& channel, const Views& views, const std::string& verb,
               const std::string& close, const std::string& advice) {
  const std::optional<Dissent> dissent = FindDissent(views);
  if (!dissent) return;
  const auto quote = [&](int rank) {
    return Rank(rank) + verb + PlainText(views[rank].value_or(""), kMaxQuote) + close;
  };
  throw channel.Explain({ErrorCode::kMismatch,
                         quote(dissent->odd) + " while " + quote(dissent->usual) + "; " + advice,
                         dissent->at_fault});
}

std::string_view TakeLine(std::string_view& lines) {
  const std::string_view line = lines.substr(0, lines.find('\n'));
  lines.remove_prefix(std::min(line.size() + 1, lines.size()));
  return line;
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
  note += problem ? PlainText(problem->what()) : std::string(bytes);
  std::vector<std::string> notes = channel.AllGather(topic, note);
  if (problem) {
    const Error plain(problem->code(), note.substr(1), problem->rank());
    throw channel.Explain(Blame(channel.rank(), plain));
  }
  for (int rank = 0; rank < channel.size(); ++rank) {
    const char code = notes[rank].at(0);
    notes[rank].erase(0, 1);
    if (code == 0) continue;
    throw channel.Explain(Blame(rank, {static_cast<ErrorCode>(code), PlainText(notes[rank])}));
  }
  return notes;
}

std::vector<std::string> AgreeOnSettings(bootstrap::Channel& channel, const Settings& settings,
                                         const std::optional<Error>& problem,
                                         const std::string& extra) {
  const std::vector<std::string> notes =
      GatherOrThrow(channel, "settings", problem, extra + AgreedOptions(settings));
  std::vector<std::string> extras;
  std::vector<std::string_view> options;
  for (int rank = 0; rank < channel.size(); ++rank) {
    if (notes[rank].size() < extra.size()) {
      throw channel.Explain({ErrorCode::kMismatch, Rank(rank) + " sent malformed settings", rank});
    }
    extras.push_back(notes[rank].substr(0, extra.size()));
    options.push_back(std::string_view(notes[rank]).substr(extra.size()));
  }
  // One option at a time, since each may have another odd rank out.
  while (!std::ranges::all_of(options, &std::string_view::empty)) {
    Views lines;
    for (std::string_view& rest : options) lines.emplace_back(TakeLine(rest));
    CheckSame(channel, lines, " has ", "", "all ranks must agree on this option");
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
  CheckSame(channel, {lists.begin(), lists.end()}, " asked for the group [", "]",
            "every rank of the parent must pass the same list");
  return members;
}

}  // namespace allfold
