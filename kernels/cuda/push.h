// The step from which the pushing reductions are made.
#ifndef ALLFOLD_KERNELS_CUDA_PUSH_H_
#define ALLFOLD_KERNELS_CUDA_PUSH_H_

#include <cstdint>

#include "kernels/cuda/case.h"
#include "kernels/cuda/lane.h"
#include "kernels/cuda/mailbox.h"
#include "kernels/cuda/span.h"

namespace allfold::gpu {

// One worker's part in pushing the same `vectors` of input to every peer, and reducing them with
// what the peers push. Both ends use the mailbox from index `first` on.
template <typename Case>
class Push {
 public:
  ALLFOLD_DEVICE Push(const Args& args, Mailbox<Case>& mailbox, Span<Case::kWhole> input,
                      uint32_t vectors, uint32_t first = 0)
      : args_(args), mailbox_(mailbox), input_(input), vectors_(vectors), first_(first) {
    if (!Case::kLoops || IsWorker()) Fetch(WorkerIndex());
  }

  ALLFOLD_DEVICE void SendToAll() {
    ForEachBatch<Case>(vectors_, [&](uint32_t index) {
      Fetch(index);
      ForBatch<Case>(index, vectors_,
                     [&](int k, uint32_t at) { mailbox_.SendToAll(first_ + at, own_[k]); });
      return true;
    });
  }

  // Hands each result of one batch to consume(k, index, result). False if the thread gave up.
  template <typename Consume>
  ALLFOLD_DEVICE bool Reduce(uint32_t index, Consume consume) {
    Fetch(index);
    Vec values[Case::kBatch][Case::kSlots];
    ALLFOLD_UNROLL
    for (int k = 0; k < Case::kBatch; ++k) {
      ALLFOLD_UNROLL
      for (Vec& value : values[k]) value = own_[k];
    }
    const auto wanted = [&](int k, int) { return k == 0 || index + k * Case::kWorkers < vectors_; };
    if (!mailbox_.Receive(first_ + index, wanted, values)) return false;
    ForBatch<Case>(index, vectors_,
                   [&](int k, uint32_t at) { consume(k, at, Case::Reduce(values[k], args_)); });
    return true;
  }

  template <typename Consume>
  ALLFOLD_DEVICE void ReduceAll(Consume consume) {
    ForEachBatch<Case>(vectors_, [&](uint32_t index) { return Reduce(index, consume); });
  }

 private:
  // The latest batch stays in registers, and for a small message it is the only one.
  ALLFOLD_DEVICE void Fetch(uint32_t index) {
    if (Case::kLoops ? index == fetched_ : fetched_ != kNothing) return;
    fetched_ = Case::kLoops ? index : 0;
    ForBatch<Case>(index, vectors_, [&](int k, uint32_t at) { own_[k] = input_.Get(at); });
  }

  static constexpr uint32_t kNothing = ~uint32_t{0};

  const Args& args_;
  Mailbox<Case>& mailbox_;
  Span<Case::kWhole> input_;
  uint32_t vectors_;
  uint32_t first_;
  uint32_t fetched_ = kNothing;
  Vec own_[Case::kBatch] = {};
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_PUSH_H_
