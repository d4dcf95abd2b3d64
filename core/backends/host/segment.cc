#include "core/backends/host/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <random>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "core/bootstrap/share.h"

namespace allfold::host {
namespace {

using bootstrap::Channel;
using bootstrap::Descriptor;

struct Failure {
  int rank;
  int error_number;

  std::string Describe(const std::string& action) const {
    return "rank " + std::to_string(rank) + " cannot " + action + ": " +
           std::generic_category().message(error_number);
  }
};

// The lowest rank whose `error_number` is not 0. Collective.
std::optional<Failure> FirstFailure(Channel& channel, const char* topic, int error_number) {
  const std::vector<int> all = channel.AllGatherValue(topic, error_number);
  for (int rank = 0; rank < channel.size(); ++rank) {
    if (all[rank] != 0) return Failure{rank, all[rank]};
  }
  return std::nullopt;
}

// Every rank unlinks the name, so that it goes even if its maker is killed.
class TemporaryName {
 public:
  explicit TemporaryName(Channel& channel) {
    std::random_device random;
    std::string proposal = "/allfold";
    for (int word = 0; word < 4; ++word) proposal += "-" + std::to_string(random());
    name_ = channel.AllGather("shared memory name", proposal)[0];
  }
  TemporaryName(const TemporaryName&) = delete;
  TemporaryName& operator=(const TemporaryName&) = delete;
  ~TemporaryName() { shm_unlink(name_.c_str()); }

  Descriptor Open(int flags) const {
    return Descriptor(shm_open(name_.c_str(), O_RDWR | flags, S_IRUSR | S_IWUSR));
  }

 private:
  std::string name_;
};

// What the machine could still give without swapping, or nothing if it does not say.
std::optional<size_t> AvailableBytes() {
  std::ifstream file("/proc/meminfo");
  for (std::string word; file >> word;) {
    if (size_t kibibytes = 0; word == "MemAvailable:" && file >> kibibytes) return kibibytes << 10;
  }
  return std::nullopt;
}

// Returns an error number.
int Allocate(int file, size_t begin, size_t end) {
  // A signal undoes the whole of one step, so a profiler's would never let a long one finish.
  constexpr size_t kStep = size_t{1} << 20;
  // The kernel kills rather than refuses, and the other ranks are taking memory meanwhile.
  constexpr size_t kBetweenLooks = 64 * kStep;
  // Growing a file past this limit would raise SIGXFSZ.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < end) return EFBIG;
  for (size_t at = begin; at < end; at += kStep) {
    const bool looks = end - begin >= kBetweenLooks && (at - begin) % kBetweenLooks == 0;
    if (looks && AvailableBytes().value_or(SIZE_MAX) < end - at) return ENOMEM;
    int result = EINTR;
    for (int attempt = 0; attempt < 1000 && result == EINTR; ++attempt) {
      result = posix_fallocate(file, static_cast<off_t>(at),
                               static_cast<off_t>(std::min(kStep, end - at)));
    }
    if (result != 0) return result;
  }
  return 0;
}

// Returns an error number.
int Map(int file, size_t offset, size_t bytes, Segment& segment,
        int access = PROT_READ | PROT_WRITE) {
  void* memory = mmap(nullptr, bytes, access, MAP_SHARED, file, static_cast<off_t>(offset));
  if (memory == MAP_FAILED) return errno;
  (void)madvise(memory, bytes, MADV_DONTFORK);  // A child must neither write to it nor keep it.
  segment = Segment(static_cast<std::byte*>(memory), Unmap{bytes});
  return 0;
}

Error MemoryError(const Failure& failure, const std::string& what) {
  const int cause = failure.error_number;
  const bool exhausted = cause == ENOMEM || cause == ENOSPC || cause == EFBIG;
  return {exhausted ? ErrorCode::kOutOfMemory : ErrorCode::kSystem,
          failure.Describe("get " + what) +
              "; check the limits on memory, on file size and on /dev/shm",
          failure.rank};
}

}  // namespace

Descriptor OpenAnonymousFile(Channel& channel) {
  Descriptor file(channel.rank() == 0 ? memfd_create("allfold", MFD_CLOEXEC) : -1);
  if (channel.size() == 1) return file;
  std::vector<Descriptor> offers = bootstrap::ShareDescriptors(channel, file.get());
  if (channel.rank() != 0) file = std::move(offers[0]);
  if (FirstFailure(channel, "shared memory descriptor", file.valid() ? 0 : EBADF)) return {};
  return file;
}

Descriptor OpenNamedFile(Channel& channel) {
  const TemporaryName name(channel);
  Descriptor file;
  for (const bool creating : {true, false}) {
    int error_number = 0;
    if (creating == (channel.rank() == 0)) {
      file = name.Open(creating ? O_CREAT | O_EXCL : 0);
      if (!file.valid()) error_number = errno;
    }
    if (const auto failure = FirstFailure(channel, "shared memory file", error_number)) {
      throw Error(ErrorCode::kUnsupported,
                  failure->Describe("open the ranks' shared memory") +
                      "; CPU ranks must share a network namespace, or else a user and /dev/shm",
                  failure->rank);
    }
  }
  return file;
}

void Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

Segment MapSegment(Channel& channel, const Descriptor& file, const Layout& layout) {
  const int rank = channel.rank();
  const size_t bytes = layout.TotalBytes();
  Segment segment;
  int error_number =
      Allocate(file.get(), rank == 0 ? 0 : layout.RankOffset(rank), layout.RankOffset(rank + 1));
  if (error_number == 0) error_number = Map(file.get(), 0, bytes, segment);
  if (const auto failure = FirstFailure(channel, "shared memory mapping", error_number)) {
    throw MemoryError(*failure, "its part of " + std::to_string(bytes) + " bytes of shared memory");
  }
  return segment;
}

Segment MapRange(int file, size_t offset, size_t bytes, int rank, const std::string& purpose) {
  Segment segment;
  int error_number = Allocate(file, offset, offset + bytes);
  if (error_number == 0) error_number = Map(file, offset, bytes, segment);
  if (error_number == 0) return segment;
  throw MemoryError({rank, error_number},
                    std::to_string(bytes) + " bytes of shared memory for " + purpose);
}

Segment MapForReading(int file, size_t bytes) {
  Segment segment;
  const int error_number = Map(file, 0, bytes, segment, PROT_READ);
  if (error_number != 0) throw SystemError("mapping a peer's buffer", error_number);
  return segment;
}

}  // namespace allfold::host
