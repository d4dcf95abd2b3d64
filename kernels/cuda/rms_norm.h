// The kernels of the fused norm: a way to get the sums (row_push.h), and the norm (row_norm.h).
//
// Few rows are each split over a cluster of blocks, since one block's path to memory is narrow. Of
// many, a block takes several, and all of those fit its mailbox together.
#ifndef ALLFOLD_KERNELS_CUDA_RMS_NORM_H_
#define ALLFOLD_KERNELS_CUDA_RMS_NORM_H_

#include <cstdint>

#include "kernels/cuda/plan.h"
#include "kernels/cuda/row_norm.h"
#include "kernels/cuda/row_push.h"

namespace allfold::gpu {

// A worker has the registers for two vectors with their residuals and weights, unless it needs them
// for kSlots ranks' vectors meanwhile.
template <typename Base, int kSlots>
struct NormCase : Base {
  static constexpr uint32_t kWorkers = NormWorkers(Base::kWhole, kSlots);
  static constexpr int kBatch = Base::kWhole && Base::kLoops && kSlots <= 2 ? 2 : 1;

  static ALLFOLD_DEVICE Vec Reduce(const Vec (&vectors)[Base::kSlots], const Args& args) {
    return Base::kSlots == 2 ? SumOfTwo<typename Base::Format>(vectors[0], vectors[1])
                             : Base::Reduce(vectors, args);
  }
};

template <typename Case, template <typename> class Sums>
struct FusedRmsNorm {
  static constexpr uint32_t kWorkers = Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    RowTile<Case> tile(args);
    RowNorm<Case> norm(args, shared, tile);
    Lane lane(args, shared, Case::World(args));
    Sums<Case> sums(args, lane, tile);
    lane.Greet();
    sums.Send();
    lane.AwaitGreetings();
    norm.Prefetch();
    sums.Settle();
    norm.Run(sums);
    lane.Leave([&] { PoisonRows(args); });
  }
};

template <typename Base>
struct OneShotRmsNorm : FusedRmsNorm<NormCase<Base, Base::kSlots>, OneShotSums> {};

// It has added up its shard before it loads a residual, so one case serves every world size.
template <typename Base>
struct TwoShotRmsNorm : FusedRmsNorm<NormCase<Base, 1>, TwoShotSums> {};

// The push of those two alone, with each row split in the same way, for a stream on which the
// cluster does not fit. Its peers cannot tell the difference. AddRmsNorm follows it.
struct SumRows {
  static constexpr uint32_t kWorkers = General::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    Lane lane(args, shared, args.world);
    if (args.row_cut.shard.value == 0) {
      Store<OneShotSums<General>>(args, lane);
    } else {
      Store<TwoShotSums<General>>(args, lane);
    }
    lane.Leave([&] { PoisonRows(args); });
  }

  template <typename Sums>
  static ALLFOLD_DEVICE void Store(const Args& args, Lane& lane) {
    RowTile<General> tile(args);
    Sums sums(args, lane, tile);
    lane.Enter();
    sums.Send();
    sums.Settle();
    tile.Sweep([&] { sums.Load(); },
               [&] {
                 Vec values[1] = {};
                 if (sums.Get(values) && tile[0]) tile.Set(args.output, tile[0], values[0]);
               });
  }
};

// The norm of a sum that is already in `output`.
template <typename Base>
struct AddRmsNorm {
  struct Case : NormCase<Base, 1> {
    static constexpr bool kIsLocal = true;
  };
  static constexpr uint32_t kWorkers = Case::kWorkers;

  struct StoredSums {
    ALLFOLD_DEVICE void Load() const {}
    ALLFOLD_DEVICE bool Get(Vec (&sums)[Case::kBatch]) const {
      tile.ForData([&](int k, auto at) { sums[k] = tile.Get(output, at); });
      return true;
    }

    const RowTile<Case>& tile;
    const char* output;
  };

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    WaitForPreviousKernel();
    AllowNextKernel();
    for (uint64_t row = BlockIndex();; Sync()) {
      RowTile<Case> tile(args, row);
      RowNorm<Case> norm(args, shared, tile);
      norm.Prefetch();
      StoredSums sums{tile, args.output};
      norm.Run(sums);
      row += BlockCount();
      if (row * args.row_bytes >= args.bytes) break;
    }
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_RMS_NORM_H_
