package allfold;

import java.util.function.LongConsumer;

/** A {@link Communicator}'s handle, and its collectives on data. */
abstract class Collectives {
  final Registrations registrations;
  final Handle handle;
  final int rank;
  final int worldSize;
  final Device device;

  /** {@code free} must not refer to this. */
  Collectives(long pointer, LongConsumer free) {
    rank = Capi.allfold_comm_get_rank(pointer);
    worldSize = Capi.allfold_comm_get_world_size(pointer);
    device = new Device(Capi.allfold_comm_get_device(pointer));
    // A local, because what the cleaner holds must not refer to this.
    Registrations held = new Registrations();
    registrations = held;
    handle = new Handle("communicator", pointer, free.andThen(comm -> held.clear()),
        comm -> Capi.allfold_comm_abort(comm, "it was closed during a call"));
  }

  /** Sums {@code data} over the ranks, in place. Collective. */
  public void allReduce(Span data) {
    allReduce(data, data, Op.SUM);
  }

  /** As {@link #allReduce(Span, Span, Op, CudaStream)}, on the default stream. */
  public void allReduce(Span input, Span output, Op op) {
    allReduce(input, output, op, CudaStream.DEFAULT);
  }

  /** Reduces the inputs into every rank's {@code output}, which may be the input. Collective. */
  public void allReduce(Span input, Span output, Op op, CudaStream stream) {
    output.require("output", input.type(), input.count());
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_all_reduce(call.self, call.read("input", input), input.count(),
          input.type().number, op.number, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As the form with a stream, on the default stream. */
  public void allReduceRmsNorm(
      Span input, Span residual, Span weight, float epsilon, Span output, Span residualOutput) {
    allReduceRmsNorm(input, residual, weight, epsilon, output, residualOutput, CudaStream.DEFAULT);
  }

  /**
   * Sets {@code residualOutput} to the sum of the inputs plus {@code residual}, and {@code output}
   * to its RMS norm times {@code weight}, whose length is that of a row. {@code output} may be
   * {@code input}, and {@code residualOutput} may be {@code residual}. Collective.
   */
  public void allReduceRmsNorm(Span input, Span residual, Span weight, float epsilon, Span output,
      Span residualOutput, CudaStream stream) {
    DataType type = input.type();
    long rows = input.divide("input", weight.count(), "the length of weight");
    weight.require("weight", type, weight.count());
    residual.require("residual", type, input.count());
    output.require("output", type, input.count());
    residualOutput.require("residualOutput", type, input.count());
    if (output.sharesArrayElementsWith(residualOutput)) {
      throw AllfoldException.invalid("output and residualOutput overlap");
    }
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_all_reduce_rms_norm(call.self, call.read("input", input),
          call.read("residual", residual), call.read("weight", weight), rows, weight.count(),
          type.number, epsilon, call.stream, call.write("output", output),
          call.write("residualOutput", residualOutput));
      call.finish(registrations);
    }
  }

  /** As the form with a stream, on the default stream. */
  public void allReduceNorm(
      Span input, Span residual, Norm norm, Span output, Span residualOutput) {
    allReduceNorm(input, residual, norm, output, residualOutput, CudaStream.DEFAULT);
  }

  /**
   * As {@code allReduceRmsNorm} in more forms, of which all ranks must use the same. Each of
   * {@code residual} and {@code residualOutput} may be null. Collective.
   */
  public void allReduceNorm(
      Span input, Span residual, Norm norm, Span output, Span residualOutput, CudaStream stream) {
    DataType type = input.type();
    long rows = input.divide("input", norm.weight.count(), "the length of weight");
    output.require("output", type, input.count());
    if (residual != null)
      residual.require("residual", type, input.count());
    if (residualOutput != null)
      residualOutput.require("residualOutput", type, input.count());
    Span[] written = {output, residualOutput, norm.quantizedOutput, norm.writtenScales()};
    for (int i = 0; i < written.length; ++i) {
      for (int j = 0; j < i && written[i] != null; ++j) {
        if (written[j] != null && written[i].sharesArrayElementsWith(written[j]))
          throw AllfoldException.invalid("two of the outputs overlap");
      }
    }
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_all_reduce_norm(call.self, call.read("input", input),
          residual == null ? 0 : call.read("residual", residual), norm.pack(call, rows), rows,
          norm.weight.count(), type.number, call.stream, call.write("output", output),
          residualOutput == null ? 0 : call.write("residualOutput", residualOutput));
      call.finish(registrations);
    }
  }

  /** As {@link #allGather(Span, Span, CudaStream)}, on the default stream. */
  public void allGather(Span input, Span output) {
    allGather(input, output, CudaStream.DEFAULT);
  }

  /** Puts the inputs into every {@code output}, in rank order. Collective. */
  public void allGather(Span input, Span output, CudaStream stream) {
    output.require("output", input.type(), Math.multiplyExact(input.count(), worldSize));
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_all_gather(call.self, call.read("input", input), input.count(),
          input.type().number, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As {@link #reduceScatter(Span, Span, Op, CudaStream)}, on the default stream. */
  public void reduceScatter(Span input, Span output, Op op) {
    reduceScatter(input, output, op, CudaStream.DEFAULT);
  }

  /** Reduces the inputs, and gives rank r part r of the result. Collective. */
  public void reduceScatter(Span input, Span output, Op op, CudaStream stream) {
    output.require("output", input.type(), input.divide("input", worldSize, "the world size"));
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_reduce_scatter(call.self, call.read("input", input), output.count(),
          input.type().number, op.number, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** Copies the {@code data} of {@code root} to every rank, in place. Collective. */
  public void broadcast(Span data, int root) {
    broadcast(data, data, root, CudaStream.DEFAULT);
  }

  /**
   * Copies the {@code input} of {@code root} to every {@code output}. The other ranks' input is
   * ignored and may be null. Collective.
   */
  public void broadcast(Span input, Span output, int root, CudaStream stream) {
    if (root == rank)
      output.require("output", input.type(), input.count());
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_broadcast(call.self, root == rank ? call.read("input", input) : 0,
          output.count(), output.type().number, root, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As {@link #reduce(Span, Span, Op, int, CudaStream)}, on the default stream. */
  public void reduce(Span input, Span output, Op op, int root) {
    reduce(input, output, op, root, CudaStream.DEFAULT);
  }

  /**
   * Reduces the inputs into the {@code output} of {@code root}, which may be the input. The other
   * ranks' output is ignored and may be null. Collective.
   */
  public void reduce(Span input, Span output, Op op, int root, CudaStream stream) {
    if (root == rank)
      output.require("output", input.type(), input.count());
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_reduce(call.self, call.read("input", input), input.count(),
          input.type().number, op.number, root, call.stream,
          root == rank ? call.write("output", output) : 0);
      call.finish(registrations);
    }
  }

  /** As {@link #gather(Span, Span, int, CudaStream)}, on the default stream. */
  public void gather(Span input, Span output, int root) {
    gather(input, output, root, CudaStream.DEFAULT);
  }

  /**
   * Puts the inputs into the {@code output} of {@code root}, in rank order. The other ranks' output
   * is ignored and may be null. Collective.
   */
  public void gather(Span input, Span output, int root, CudaStream stream) {
    if (root == rank)
      output.require("output", input.type(), Math.multiplyExact(input.count(), worldSize));
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_gather(call.self, call.read("input", input), input.count(),
          input.type().number, root, call.stream, root == rank ? call.write("output", output) : 0);
      call.finish(registrations);
    }
  }

  /** As {@link #scatter(Span, Span, int, CudaStream)}, on the default stream. */
  public void scatter(Span input, Span output, int root) {
    scatter(input, output, root, CudaStream.DEFAULT);
  }

  /**
   * Gives rank r part r of the {@code input} of {@code root}. The other ranks' input is ignored and
   * may be null. Collective.
   */
  public void scatter(Span input, Span output, int root, CudaStream stream) {
    if (root == rank)
      output.require("output", input.type(), input.divide("input", worldSize, "the world size"));
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_scatter(call.self, root == rank ? call.read("input", input) : 0,
          output.count(), output.type().number, root, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As {@link #alltoall(Span, Span, CudaStream)}, on the default stream. */
  public void alltoall(Span input, Span output) {
    alltoall(input, output, CudaStream.DEFAULT);
  }

  /** Makes part r of rank s's input part s of rank r's output. They must be apart. Collective. */
  public void alltoall(Span input, Span output, CudaStream stream) {
    long count = input.divide("input", worldSize, "the world size");
    output.require("output", input.type(), input.count());
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_alltoall(call.self, call.read("input", input), count, input.type().number,
          call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As {@link #allGatherv(Span, Span, long[], CudaStream)}, on the default stream. */
  public void allGatherv(Span input, Span output, long[] counts) {
    allGatherv(input, output, counts, CudaStream.DEFAULT);
  }

  /**
   * Puts the {@code counts[r]} elements of each rank r into every {@code output}, in rank order.
   * All ranks give the same counts, and any may be 0. Collective.
   */
  public void allGatherv(Span input, Span output, long[] counts, CudaStream stream) {
    long[] fixed = counts.clone(); // No other thread can change it once it is checked.
    output.require("output", input.type(), total("counts", fixed));
    input.require("input", input.type(), fixed[rank]);
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_all_gatherv(call.self, call.read("input", input), fixed,
          input.type().number, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As {@link #alltoallv(Span, Span, long[], long[], CudaStream)}, on the default stream. */
  public void alltoallv(Span input, Span output, long[] inputCounts, long[] outputCounts) {
    alltoallv(input, output, inputCounts, outputCounts, CudaStream.DEFAULT);
  }

  /**
   * Sends the next {@code inputCounts[r]} elements to each rank r, and puts the {@code
   * outputCounts[s]} from each rank s into {@code output}, in rank order. Collective.
   */
  public void alltoallv(
      Span input, Span output, long[] inputCounts, long[] outputCounts, CudaStream stream) {
    long[] sent = inputCounts.clone();
    long[] expected = outputCounts.clone();
    input.require("input", input.type(), total("inputCounts", sent));
    output.require("output", input.type(), total("outputCounts", expected));
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_alltoallv(call.self, call.read("input", input), sent, expected,
          input.type().number, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As {@link #alltoallTranspose(Span, Span, long, CudaStream)}, on the default stream. */
  public void alltoallTranspose(Span input, Span output, long columns) {
    alltoallTranspose(input, output, columns, CudaStream.DEFAULT);
  }

  /**
   * With W ranks, turns row-major inputs [rows, columns] into outputs [rows / W, W * columns]: rank
   * r gets part r of every rank's rows, side by side. Collective.
   */
  public void alltoallTranspose(Span input, Span output, long columns, CudaStream stream) {
    long rows = columns == 0 && input.count() == 0 ? 0 : input.divide("input", columns, "columns");
    output.require("output", input.type(), input.count());
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_alltoall_transpose(call.self, call.read("input", input), rows, columns,
          input.type().number, call.stream, call.write("output", output));
      call.finish(registrations);
    }
  }

  /** As {@link #barrier(CudaStream)}, on the default stream. */
  public void barrier() {
    barrier(CudaStream.DEFAULT);
  }

  /** Completes when every rank has reached it: on a GPU, in stream order. Collective. */
  public void barrier(CudaStream stream) {
    try (Call call = new Call(handle, device, stream)) {
      Capi.allfold_comm_barrier(call.self, call.stream);
      call.finish(registrations);
    }
  }

  /** Adds up a count for each rank. */
  private long total(String name, long[] counts) {
    if (counts.length != worldSize) {
      throw AllfoldException.invalid(
          name + " has " + counts.length + " counts, not one for each of " + worldSize + " ranks");
    }
    long total = 0;
    for (long count : counts) {
      total += count;
      if (count < 0 || total < 0)
        throw AllfoldException.invalid(
            name + " has the count " + count + ", which is out of range");
    }
    return total;
  }
}
