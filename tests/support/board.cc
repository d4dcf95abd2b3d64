#include "tests/support/board.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <ctime>

namespace allfold::multirank {

double Now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + (1e-9 * static_cast<double>(time.tv_nsec));
}

void Sleep(double seconds) { usleep(static_cast<useconds_t>(seconds * 1e6)); }

void Bell::Ring() {
  ++count_;
  syscall(SYS_futex, &count_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Bell::Await(uint32_t seen) {
  const timespec limit{.tv_sec = 0, .tv_nsec = 50'000'000};
  syscall(SYS_futex, &count_, FUTEX_WAIT, seen, &limit, nullptr, 0);
}

Board* Board::Map(int descriptor) {
  void* address = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {
    std::perror("cannot map the ranks' board");
    std::abort();
  }
  return static_cast<Board*>(address);
}

void Board::Unmap(Board* board) { munmap(board, sizeof(Board)); }

void Board::Barrier(int rank, int size) {
  const uint32_t turn = ++seats[rank].arrivals;
  ++seats[rank].steps;
  const auto complete = [&] {
    for (int peer = 0; peer < size; ++peer) {
      if (seats[peer].arrivals < turn && !seats[peer].gone) return false;
    }
    return true;
  };
  if (complete()) return meeting.Ring();
  for (uint32_t seen = meeting.count(); !complete(); seen = meeting.count()) meeting.Await(seen);
}

}  // namespace allfold::multirank
