// Two ranks as processes, joined by a socket.
//
// A process that dies while its kernel runs can wedge an MPS server. So a request to end, such as
// Ctrl-C, takes effect only at the next swap, which the ranks make with their streams idle.
#ifndef ALLFOLD_BENCH_GPU_MODEL_PAIR_H_
#define ALLFOLD_BENCH_GPU_MODEL_PAIR_H_

#include <sys/types.h>

#include <cstddef>

namespace allfold::bench {

class Pair {
 public:
  // Forks, so it must come before CUDA and any thread. The child is rank 1.
  Pair();
  // Rank 0 waits for the other to exit.
  ~Pair();
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;

  int rank() const { return child_ == 0 ? 1 : 0; }

  // Returns the other rank's value. It returns on both ranks or on neither, and throws if the other
  // has gone.
  template <typename T>
  T Swap(const T& own) const {
    T other;
    Swap(&own, sizeof(T), &other);
    return other;
  }

  // Returns rank 0's.
  template <typename T>
  T Broadcast(const T& own) const {
    const T other = Swap(own);
    return rank() == 0 ? own : other;
  }

 private:
  void Swap(const void* own, size_t bytes, void* other) const;

  int socket_ = -1;
  pid_t child_ = 0;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_MODEL_PAIR_H_
