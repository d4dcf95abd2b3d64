#include "core/backends/cuda/symmetric_memory.h"

#include <gtest/gtest.h>

#include <deque>

#include "core/bootstrap/test_ranks.h"
#include "core/device/devices.h"
#include "core/device/runtime.h"
#include "tests/support/reference.h"

namespace allfold::cuda {
namespace {

using Place = SymmetricMemory::Place;

TEST(SymmetricMemory, SeveralAtOnceInEitherPlaceKeepTheirAddresses) {
  if (device::Count() == 0) GTEST_SKIP() << "no GPU";
  bootstrap::RunTestRanks(3, [](bootstrap::TestRank& self) {
    const device::Scope scope(0);
    std::deque<SymmetricMemory> all;
    for (const Place place : {Place::kDevice, Place::kHost, Place::kDevice, Place::kHost}) {
      all.emplace_back(*self.channel, 0, place, 1);
    }
    for (const size_t life : {0, 100}) {
      const auto data = [&](size_t i, int rank) {
        return reference::Generate(reference::Type::kUint8, all[i].bytes(), {}, life + i, rank);
      };
      const int next = (self.rank + 1) % self.size;
      for (size_t i = 0; i < all.size(); ++i) {
        all[i].Map(*self.channel);
        device::Check(
            cudaMemcpy(all[i].Of(next), data(i, next).data(), all[i].bytes(), cudaMemcpyDefault),
            "writing");
      }
      device::Check(cudaDeviceSynchronize(), "writing");
      self.channel->Barrier("written");
      for (size_t i = 0; i < all.size(); ++i) {
        reference::Bytes own(all[i].bytes());
        device::Check(cudaMemcpy(own.data(), all[i].Of(self.rank), own.size(), cudaMemcpyDefault),
                      "reading");
        EXPECT_TRUE(own == data(i, self.rank)) << i;
        CUmemGenericAllocationHandle handle = 0;
        CUmemAllocationProp properties{};
        device::Check(ALLFOLD_DRIVER(cuMemRetainAllocationHandle)(&handle, all[i].Of(self.rank)),
                      "asking");
        device::Check(ALLFOLD_DRIVER(cuMemGetAllocationPropertiesFromHandle)(&properties, handle),
                      "asking");
        device::Check(ALLFOLD_DRIVER(cuMemRelease)(handle), "asking");
        EXPECT_EQ(properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE, i % 2 == 0);
        all[i].Unmap();
      }
    }
  });
}

}  // namespace
}  // namespace allfold::cuda
