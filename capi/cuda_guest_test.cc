// How the library treats a program's own CUDA memory, context and captures. One rank is enough.
#include <allfold.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <thread>

#include "capi/test_support.h"

namespace allfold::capi {
namespace {

constexpr size_t kBytes = size_t{2} << 20;

class CudaGuest : public testing::Test {
 protected:
  void SetUp() override {
    if (allfold_device_count() == 0) GTEST_SKIP() << "no GPU";
    ASSERT_TRUE(Ok(Join(NewId(), 0, 1, 0, comm)));
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    ASSERT_EQ(cudaMalloc(&memory, kBytes), cudaSuccess);
  }

  void TearDown() override {
    if (!comm) return;
    EXPECT_TRUE(Ok(Wait()));
    EXPECT_EQ(cudaFree(memory), cudaSuccess);
    EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
  }

  allfold_error* Sum(const void* input, size_t bytes, void* output) const {
    return allfold_comm_all_reduce(comm.get(), input, bytes, ALLFOLD_DTYPE_UINT8, ALLFOLD_OP_SUM,
                                   reinterpret_cast<uintptr_t>(stream), output);
  }

  allfold_error* Wait() const {
    bool done = false;
    allfold_error* error =
        allfold_comm_wait(comm.get(), reinterpret_cast<uintptr_t>(stream), 10000, &done);
    EXPECT_EQ(done, error == nullptr);
    return error;
  }

  Comm comm;
  cudaStream_t stream = nullptr;
  void* memory = nullptr;
};

TEST_F(CudaGuest, OnlyDeviceAndManagedMemoryIsTaken) {
  void* pinned = nullptr;
  void* managed = nullptr;
  char pageable = 0;
  ASSERT_EQ(cudaMallocHost(&pinned, 1), cudaSuccess);
  ASSERT_EQ(cudaMallocManaged(&managed, 1), cudaSuccess);
  EXPECT_TRUE(Refused(Sum(&pageable, 1, memory), "input is host memory"));
  EXPECT_TRUE(Refused(Sum(memory, 1, pinned), "output is host memory"));
  EXPECT_TRUE(Refused(Sum(memory, kBytes + 1, memory), "its allocation ends"));
  EXPECT_TRUE(Ok(Sum(memory, kBytes, memory)));
  EXPECT_TRUE(Ok(Sum(memory, 1, managed)));
  EXPECT_TRUE(Ok(Wait()));

  Comm cpu;
  ASSERT_TRUE(Ok(Join(NewId(), 0, 1, ALLFOLD_DEVICE_CPU, cpu)));
  EXPECT_TRUE(Refused(allfold_comm_all_gather(cpu.get(), memory, 1, ALLFOLD_DTYPE_UINT8, 0, pinned),
                      "input is device memory"));
  EXPECT_TRUE(Ok(allfold_comm_all_gather(cpu.get(), managed, 1, ALLFOLD_DTYPE_UINT8, 0, pinned)));
  EXPECT_EQ(cudaFreeHost(pinned), cudaSuccess);
  EXPECT_EQ(cudaFree(managed), cudaSuccess);
}

TEST_F(CudaGuest, AThreadWithoutAContextGetsNone) {
  void* function = nullptr;
  ASSERT_EQ(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, 0, nullptr),
            cudaSuccess);
  std::thread([&] {
    for (int call = 0; call < 2; ++call) EXPECT_TRUE(Ok(Sum(memory, 64, memory)));
    CUcontext context = nullptr;
    EXPECT_EQ(reinterpret_cast<decltype(&cuCtxGetCurrent)>(function)(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).join();
}

TEST_F(CudaGuest, ACaptureSurvivesRefusalsAndMayAllocate) {
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  void* scratch = nullptr;
  char host = 0;
  EXPECT_EQ(cudaMallocAsync(&scratch, 64, stream), cudaSuccess);
  EXPECT_EQ(cudaMemsetAsync(scratch, 42, 64, stream), cudaSuccess);
  EXPECT_TRUE(Ok(Sum(scratch, 64, memory)));
  EXPECT_TRUE(Refused(Sum(&host, 1, memory), "input is host memory"));
  EXPECT_TRUE(Fails(Wait(), ALLFOLD_ERROR_CODE_INVALID_STATE, "being captured"));
  EXPECT_EQ(cudaFreeAsync(scratch, stream), cudaSuccess);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  EXPECT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  EXPECT_TRUE(Ok(Wait()));
  EXPECT_EQ(cudaMemcpy(&host, memory, 1, cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_EQ(host, 42);
  EXPECT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

}  // namespace
}  // namespace allfold::capi
