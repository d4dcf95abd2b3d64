#include "bench/cpu/mpi.h"

#include <array>
#include <bit>
#include <cstdint>

#include "core/base/parse.h"

namespace allfold::bench {
namespace {

// bfloat16 conversions that vectorise, for numbers that are not NaN.
constexpr float Widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t Narrow(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

#ifdef __x86_64__
[[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#endif
void AddBfloat16(const uint16_t* __restrict input, uint16_t* __restrict sums, int count) {
  for (int i = 0; i < count; ++i) sums[i] = Narrow(Widen(input[i]) + Widen(sums[i]));
}

void Operator(const void* input, void* sums, const int* count, void* /*type*/) {
  AddBfloat16(static_cast<const uint16_t*>(input), static_cast<uint16_t*>(sums), *count);
}

}  // namespace

bool Mpi::Launched() { return !ReadVariable("OMPI_COMM_WORLD_SIZE").empty(); }

// Open MPI's predefined handles are the addresses of its globals.
Mpi::Mpi()
    : library_("libmpi.so.40", RTLD_GLOBAL),
      world_(library_.Find<void>("ompi_mpi_comm_world")),
      finalize_(library_.Find<int()>("MPI_Finalize")),
      all_reduce_(
          library_.Find<int(const void*, void*, int, void*, void*, void*)>("MPI_Allreduce")),
      float_(library_.Find<void>("ompi_mpi_float")),
      word_(library_.Find<void>("ompi_mpi_uint16_t")),
      float_sum_(library_.Find<void>("ompi_mpi_op_sum")) {
  library_.Find<int(int*, char***)>("MPI_Init")(nullptr, nullptr);
  library_.Find<int(void*, int*)>("MPI_Comm_rank")(world_, &rank_);
  library_.Find<int(void*, int*)>("MPI_Comm_size")(world_, &size_);
  library_.Find<int(decltype(&Operator), int, void**)>("MPI_Op_create")(Operator, /*commute=*/1,
                                                                        &bfloat16_sum_);
}

Mpi::~Mpi() { finalize_(); }

std::string Mpi::Version() const {
  std::array<char, 8192> text = {};
  int length = 0;
  library_.Find<int(char*, int*)>("MPI_Get_library_version")(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find(','));
}

void Mpi::Broadcast(allfold_unique_id& id) const {
  library_.Find<int(void*, int, void*, int, void*)>("MPI_Bcast")(&id, sizeof(id) / 2, word_, 0,
                                                                 world_);
}

void Mpi::AllReduce(const Case& what, const void* input, void* output) const {
  const bool wide = what.dtype == ALLFOLD_DTYPE_FLOAT32;
  all_reduce_(input, output, static_cast<int>(what.count()), wide ? float_ : word_,
              wide ? float_sum_ : bfloat16_sum_, world_);
}

}  // namespace allfold::bench
