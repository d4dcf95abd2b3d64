#include "bench/gpu/team.h"

#include <condition_variable>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

namespace allfold::bench {

void Check(cudaError_t status, std::source_location where) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(where.file_name()) + ":" + std::to_string(where.line()) +
                           ": " + cudaGetErrorString(status));
}

DeviceMemory Allocate(size_t bytes) {
  void* data = nullptr;
  Check(cudaMalloc(&data, bytes));
  DeviceMemory memory(data, cudaFree);
  Check(cudaMemset(data, 0, bytes));
  Check(cudaDeviceSynchronize());
  return memory;
}

Event NewEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

Stream NewStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Graph Capture(cudaStream_t stream, const std::function<void()>& work) {
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  Check(cudaStreamEndCapture(stream, &graph));
  return Graph(graph);
}

GraphExec Instantiate(const Graph& graph, cudaStream_t stream) {
  cudaGraphExec_t exec = nullptr;
  Check(cudaGraphInstantiate(&exec, graph.get(), 0));
  GraphExec owner(exec);
  Check(cudaGraphUpload(exec, stream));
  return owner;
}

class Team::Threads {
 public:
  explicit Threads(const std::vector<Rank>& ranks) {
    for (const Rank& rank : ranks) {
      threads_.emplace_back([this, &rank](const std::stop_token& stop) { Serve(rank, stop); });
    }
  }

  void Run(const RankFunction& function) {
    std::unique_lock lock(mutex_);
    function_ = &function;
    running_ = threads_.size();
    ++round_;
    started_.notify_all();
    finished_.wait(lock, [this] { return running_ == 0; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void Serve(const Rank& rank, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    for (uint64_t done = 0; started_.wait(lock, stop, [&] { return round_ > done; }); ++done) {
      lock.unlock();
      std::exception_ptr error;
      try {
        Check(cudaSetDevice(rank.device));
        (*function_)(rank);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      if (!error_) error_ = error;
      if (--running_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any started_;
  std::condition_variable finished_;
  const RankFunction* function_ = nullptr;
  uint64_t round_ = 0;
  size_t running_ = 0;
  std::exception_ptr error_;
  std::vector<std::jthread> threads_;
};

Team::Team(int size, size_t max_bytes) : max_bytes_(max_bytes), ranks_(size) {
  int devices = 0;
  Check(cudaGetDeviceCount(&devices));
  shares_gpu_ = devices < size;

  void* signals = nullptr;
  Check(cudaHostAlloc(&signals, sizeof(Signals), cudaHostAllocMapped | cudaHostAllocPortable));
  signals_.reset(static_cast<Signals*>(signals));
  *signals_ = {};

  for (int index = 0; index < size; ++index) {
    Rank& rank = ranks_[index];
    rank.index = index;
    rank.device = shares_gpu_ ? 0 : index;
    Check(cudaSetDevice(rank.device));
    Check(cudaDeviceGetAttribute(&rank.max_blocks, cudaDevAttrMultiProcessorCount, rank.device));
    if (shares_gpu_) rank.max_blocks /= size;
    rank.stream = streams_.emplace_back(NewStream()).get();
    rank.start = NewEvent();
    rank.stop = NewEvent();
    for (DeviceMemory* buffer : {&rank.source, &rank.input, &rank.output, &rank.residual,
                                 &rank.residual_output, &rank.weight, &rank.scratch}) {
      *buffer = Allocate(max_bytes);
    }
  }
  threads_ = std::make_unique<Threads>(ranks_);
}

Team::~Team() = default;

void Team::Run(const RankFunction& function) { threads_->Run(function); }

void Team::ForEach(const RankFunction& function) const {
  for (const Rank& rank : ranks_) {
    Check(cudaSetDevice(rank.device));
    function(rank);
  }
}

void Team::Drain() const {
  ForEach([](const Rank& rank) { Check(cudaStreamSynchronize(rank.stream)); });
}

void Team::EnablePeerAccess() const {
  ForEach([this](const Rank& rank) {
    for (const Rank& peer : ranks_) {
      if (peer.device == rank.device) continue;
      const cudaError_t status = cudaDeviceEnablePeerAccess(peer.device, 0);
      if (status != cudaErrorPeerAccessAlreadyEnabled) Check(status);
      cudaGetLastError();
    }
  });
}

}  // namespace allfold::bench
