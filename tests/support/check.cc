#include "tests/support/check.h"

#include <cstdio>
#include <cstdlib>

#include "tests/support/board.h"

namespace allfold::multirank {
namespace {

Board* report_board = nullptr;
thread_local int thread_rank = -1;

}  // namespace

void ReportTo(Board& board) { report_board = &board; }
void ActAs(int rank) { thread_rank = rank; }

void Doing(const std::string& step) {
  if (thread_rank < 0) return;
  Seat& seat = report_board->seats[thread_rank];
  std::snprintf(seat.doing.data(), seat.doing.size(), "%s", step.c_str());
  ++seat.steps;
}

void Fail(const std::string& message, Where where) {
  const uint32_t turn = report_board->complaint_count++;
  if (turn < report_board->complaints.size()) {
    const std::string who = thread_rank < 0 ? "a worker" : Text("rank ", thread_rank);
    auto& complaint = report_board->complaints[turn];
    std::snprintf(complaint.data(), complaint.size(), "%s, at %s:%u: %s", who.c_str(),
                  where.file_name(), where.line(), message.c_str());
  }
  std::fflush(stdout);
  // Lets ranks that fail for the same reason say so too.
  Sleep(0.02);
  std::_Exit(1);
}

void Require(bool condition, const std::string& expectation, Where where) {
  if (!condition) Fail("expected " + expectation, where);
}

void Must(const Outcome& outcome, Where where) {
  if (!outcome.ok()) Fail(outcome.Describe(), where);
}

void MustFail(const Outcome& outcome, allfold_error_code code, const std::string& words,
              Where where) {
  Require(outcome.code == code && outcome.message.find(words) != std::string::npos,
          Text("error ", code, " with \"", words, "\", not ", outcome.Describe()), where);
}

void MustBlame(const Outcome& outcome, allfold_error_code code, int culprit, Where where) {
  MustFail(outcome, code, Text("ank ", culprit), where);
  Require(outcome.rank == culprit, Text("rank ", culprit, " in ", outcome.Describe()), where);
}

}  // namespace allfold::multirank
