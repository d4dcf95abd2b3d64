#include "cli/rank.h"

#include <utility>

namespace allfold::cli {

Rank::Rank(Comm comm, ThreadTeam* team) : comm_(std::move(comm)), team_(team) {
  Fence();
  if (on_gpu()) stream_ = Make<Stream>(allfold_stream_new, device());
  if (!is_thread()) {
    gathered_ = Make<Buffer>(allfold_buffer_new, device(), sizeof(double) * world_size());
  }
  Fence();
}

std::string Rank::Describe() const {
  return std::to_string(world_size()) + (is_thread() ? " thread" : " process") +
         (world_size() == 1 ? " rank" : " ranks") + (on_gpu() ? " on cuda" : " on cpu");
}

void Rank::Barrier() {
  if (is_thread()) {
    team_->Barrier();
    return;
  }
  Check(allfold_comm_barrier(comm(), stream_handle()));
  Wait(comm(), stream_handle());
}

void Rank::Fence() {
  if (is_thread() && on_gpu()) team_->Barrier();
}

std::vector<double> Rank::Gather(double value) {
  if (is_thread()) return team_->Gather(index(), value);
  std::vector<double> all(world_size());
  auto* const data = static_cast<double*>(allfold_buffer_get_data(gathered_.get()));
  Check(allfold_buffer_write(gathered_.get(), sizeof(value) * index(), &value, sizeof(value),
                             stream_handle()));
  Check(allfold_comm_all_gather(comm(), data + index(), 1, ALLFOLD_DTYPE_FLOAT64, stream_handle(),
                                data));
  Wait(comm(), stream_handle());
  Check(allfold_buffer_read(gathered_.get(), 0, sizeof(value) * all.size(), stream_handle(),
                            all.data()));
  return all;
}

}  // namespace allfold::cli
