import allfold.Communicator;
import allfold.Config;
import allfold.DataType;
import allfold.Device;
import allfold.DeviceBuffer;
import allfold.Span;
import allfold.UniqueId;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/**
 * Overhead C_NANOSECONDS: times an all-reduce of 16 floats on one CPU rank, which is nearly all
 * overhead. The best batch counts, so that neither warm-up nor other load does.
 */
final class Overhead {
  private static final int COUNT = 16;
  private static final int CALLS = 2000;
  private static final int BATCHES = 1000;

  private Overhead() {}

  public static void main(String[] args) {
    double baseline = Double.parseDouble(args[0]);
    System.out.printf("%-14s %6.0f ns%n", "C", baseline);
    Config config = Config.builder().device(Device.CPU).build();
    try (Communicator comm = Communicator.join(UniqueId.generate(), 0, 1, config);
        DeviceBuffer buffer = DeviceBuffer.allocate(Device.CPU, 4 * COUNT)) {
      Span array = Span.of(new float[COUNT]);
      buffer.write(array);
      ByteBuffer direct = ByteBuffer.allocateDirect(4 * COUNT).order(ByteOrder.nativeOrder());
      report("direct buffer", comm, Span.of(direct.asFloatBuffer()), baseline);
      report("device buffer", comm, buffer.span(DataType.FLOAT32), baseline);
      report("array", comm, array, baseline);
    }
  }

  private static void report(String name, Communicator comm, Span data, double baseline) {
    double best = Double.MAX_VALUE;
    for (int batch = 0; batch < BATCHES; ++batch) {
      long start = System.nanoTime();
      for (int call = 0; call < CALLS; ++call) comm.allReduce(data);
      best = Math.min(best, (double) (System.nanoTime() - start) / CALLS);
    }
    System.out.printf("%-14s %6.0f ns  %+6.0f ns%n", name, best, best - baseline);
  }
}
