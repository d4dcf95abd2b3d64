// Devices, buffers, streams, graphs and the machine's report.
#include <memory>
#include <string>

#include "capi/boundary.h"
#include "core/comm/report.h"
#include "core/device/buffer.h"
#include "core/device/devices.h"
#include "core/device/stream.h"

using allfold::capi::Guard;
using allfold::capi::NotNull;

struct allfold_buffer {
  std::unique_ptr<allfold::device::Buffer> buffer;
};

struct allfold_stream {
  allfold::device::Stream stream;
};

struct allfold_graph {
  std::unique_ptr<allfold::device::Graph> graph;
};

struct allfold_report {
  std::string text;
};

int32_t allfold_device_count() { return allfold::device::Count(); }

allfold_error* allfold_buffer_new(int32_t device, size_t size, allfold_buffer** buffer) {
  return Guard([&] {
    NotNull(buffer, "buffer");
    *buffer = new allfold_buffer{std::make_unique<allfold::device::Buffer>(device, size)};
  });
}

allfold_error* allfold_buffer_new_symmetric(allfold_comm* comm, size_t size,
                                            allfold_buffer** buffer) {
  return Guard([&] {
    allfold::Communicator& communicator = allfold::capi::Unwrap(comm);
    NotNull(buffer, "buffer");
    *buffer = new allfold_buffer{communicator.Change(&allfold::Registrations::NewSymmetric, size)};
  });
}

void* allfold_buffer_get_data(const allfold_buffer* buffer) {
  return buffer != nullptr ? buffer->buffer->data() : nullptr;
}

size_t allfold_buffer_get_size(const allfold_buffer* buffer) {
  return buffer != nullptr ? buffer->buffer->size() : 0;
}

allfold_error* allfold_buffer_write(allfold_buffer* buffer, size_t offset, const void* source,
                                    size_t size, uintptr_t stream) {
  return Guard([&] {
    NotNull(buffer, "buffer");
    if (size != 0) NotNull(source, "source");
    buffer->buffer->Write(offset, source, size, stream);
  });
}

allfold_error* allfold_buffer_read(const allfold_buffer* buffer, size_t offset, size_t size,
                                   uintptr_t stream, void* destination) {
  return Guard([&] {
    NotNull(buffer, "buffer");
    if (size != 0) NotNull(destination, "destination");
    buffer->buffer->Read(offset, size, stream, destination);
  });
}

void allfold_buffer_free(allfold_buffer* buffer) { delete buffer; }

allfold_error* allfold_stream_new(int32_t device, allfold_stream** stream) {
  return Guard([&] {
    NotNull(stream, "stream");
    *stream = new allfold_stream{allfold::device::Stream(device)};
  });
}

uintptr_t allfold_stream_get_handle(const allfold_stream* stream) {
  return stream != nullptr ? stream->stream.handle() : 0;
}

allfold_error* allfold_stream_wait(const allfold_stream* stream) {
  return Guard([&] { NotNull(stream, "stream")->stream.Wait(); });
}

allfold_error* allfold_stream_begin_capture(allfold_stream* stream) {
  return Guard([&] { NotNull(stream, "stream")->stream.BeginCapture(); });
}

allfold_error* allfold_stream_end_capture(allfold_stream* stream, allfold_graph** graph) {
  return Guard([&] {
    // The capture ends even when there is nowhere to put the graph.
    auto captured = NotNull(stream, "stream")->stream.EndCapture();
    NotNull(graph, "graph");
    *graph = new allfold_graph{std::move(captured)};
  });
}

void allfold_stream_free(allfold_stream* stream) { delete stream; }

allfold_error* allfold_graph_launch(allfold_graph* graph, uintptr_t stream) {
  return Guard([&] { NotNull(graph, "graph")->graph->Launch(stream); });
}

void allfold_graph_free(allfold_graph* graph) { delete graph; }

allfold_error* allfold_report_new(allfold_report** report) {
  return Guard([&] {
    NotNull(report, "report");
    *report = new allfold_report{allfold::DescribeMachine()};
  });
}

const char* allfold_report_get_text(const allfold_report* report) {
  return report != nullptr ? report->text.c_str() : "";
}

void allfold_report_free(allfold_report* report) { delete report; }
