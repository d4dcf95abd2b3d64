package allfold;

import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.EnumSet;
import java.util.Map;
import java.util.Random;
import java.util.function.DoubleBinaryOperator;
import java.util.function.IntBinaryOperator;
import org.junit.Test;

/** Every collective and kind of memory, against plain Java. */
public class CollectivesTest {
  private static final int RANKS = 3;
  private static final int COUNT = 1002;

  private static float[] input(int rank) {
    Random random = new Random(rank);
    float[] values = new float[COUNT];
    for (int i = 0; i < COUNT; ++i) values[i] = (float) random.nextGaussian();
    return values;
  }

  private static float[] poisoned(int count) {
    float[] values = new float[count];
    Arrays.fill(values, -777f);
    return values;
  }

  private static float[] reduced(Op op) {
    DoubleBinaryOperator step = op == Op.PROD ? (a, b)
        -> a * b
        : op == Op.MAX ? Math::max
    : op == Op.MIN     ? Math::min
                       : Double::sum;
    float[] result = input(0);
    for (int rank = 1; rank < RANKS; ++rank) {
      float[] next = input(rank);
      for (int i = 0; i < COUNT; ++i) result[i] = (float) step.applyAsDouble(result[i], next[i]);
    }
    for (int i = 0; op == Op.AVG && i < COUNT; ++i) result[i] /= RANKS;
    return result;
  }

  @Test
  public void aSymmetricBufferGoesDirectAndItsViewOutlivesIt() throws Exception {
    int copies = 20;
    Ranks.run(RANKS, comm -> {
      FloatBuffer view;
      try (DeviceBuffer buffer = DeviceBuffer.allocateSymmetric(comm, 4L * copies * COUNT)) {
        view = buffer.asByteBuffer().asFloatBuffer();
        for (int i = 0; i < copies; ++i) view.put(input(comm.rank()));
        Span all = buffer.span(DataType.FLOAT32);
        comm.allReduce(all, all, Op.SUM);
      }
      assertEquals(1, comm.directCalls());
      float[] output = poisoned(COUNT);
      for (view.rewind(); view.hasRemaining();) {
        view.get(output);
        assertArrayEquals(reduced(Op.SUM), output, 0);
      }
    });
  }

  @Test
  public void allReduceWithEveryOperator() throws Exception {
    Ranks.run(RANKS, comm -> {
      for (Op op : EnumSet.range(Op.SUM, Op.AVG)) {
        float[] input = input(comm.rank());
        float[] output = poisoned(COUNT);
        comm.allReduce(Span.of(input), Span.of(output), op);
        assertArrayEquals(op.name(), reduced(op), output, 0);
        assertArrayEquals(input(comm.rank()), input, 0);
      }
      comm.allReduce(Span.of(new float[0]));
      comm.barrier();
    });
  }

  @Test
  public void allReduceOfEveryType() throws Exception {
    Ranks.run(2, comm -> {
      boolean first = comm.rank() == 0;
      for (boolean signed : new boolean[] {true, false}) {
        int value = first ? -5 : 7;
        byte[] bytes = {(byte) value};
        int[] ints = {value};
        long[] longs = {(long) value << 40};
        Span[] spans = {Span.of(bytes), Span.of(ints), Span.of(longs)};
        DataType[] unsigned = {DataType.UINT8, DataType.UINT32, DataType.UINT64};
        for (int i = 0; i < 3; ++i) {
          Span span = signed ? spans[i] : spans[i].as(unsigned[i]);
          comm.allReduce(span, span, Op.MAX);
        }
        long max = signed ? 7 : -5;
        assertArrayEquals(
            new long[] {max, max, max << 40}, new long[] {bytes[0], ints[0], longs[0]});
      }
      double[] doubles = {first ? 0.1 : 0.2};
      comm.allReduce(Span.of(doubles));
      assertEquals(0.1 + 0.2, doubles[0], 0);
      // 1 + 2 = 3.
      short[] half = {(short) (first ? 0x3c00 : 0x4000)};
      short[] brain = {(short) (first ? 0x3f80 : 0x4000)};
      comm.allReduce(Span.of(half, DataType.FLOAT16));
      comm.allReduce(Span.of(brain, DataType.BFLOAT16));
      assertEquals(0x4200, half[0]);
      assertEquals(0x4040, brain[0]);
      // The same, and the largest value twice, which saturates.
      byte[] e4m3 = {(byte) (first ? 0x38 : 0x40), 0x7e};
      byte[] e5m2 = {(byte) (first ? 0x3c : 0x40), 0x7b};
      comm.allReduce(Span.of(e4m3).as(DataType.FLOAT8_E4M3));
      comm.allReduce(Span.of(e5m2).as(DataType.FLOAT8_E5M2));
      assertArrayEquals(new byte[] {0x44, 0x7e}, e4m3);
      assertArrayEquals(new byte[] {0x42, 0x7b}, e5m2);
    });
  }

  @Test
  public void buffersAreUsedFromPositionToLimit() throws Exception {
    Ranks.run(RANKS, comm -> {
      int size = COUNT + 10;
      ByteBuffer bytes = ByteBuffer.allocateDirect(4 * size).order(ByteOrder.nativeOrder());
      FloatBuffer heap = FloatBuffer.allocate(size + 2).position(2).slice();
      float[] expected = poisoned(size);
      System.arraycopy(reduced(Op.SUM), 0, expected, 3, COUNT);
      for (int kind = 0; kind < 3; ++kind) {
        FloatBuffer floats = kind == 0 ? heap : bytes.asFloatBuffer();
        floats.put(0, poisoned(size)).put(3, input(comm.rank())).position(3).limit(3 + COUNT);
        comm.allReduce(kind < 2
                ? Span.of(floats)
                : Span.of(bytes.position(12).limit(12 + 4 * COUNT), DataType.FLOAT32));
        assertEquals(3, floats.position());
        float[] result = new float[size];
        floats.clear().get(result);
        assertArrayEquals(expected, result, 0);
      }
    });
  }

  @Test
  public void deviceBuffersAndAddressesAbove32Bits() throws Exception {
    Ranks.run(RANKS, comm -> {
      // A block this large is a mapping of its own, near the top of the address space.
      try (DeviceBuffer buffer = DeviceBuffer.allocate(Device.CPU, 64 << 20)) {
        assertEquals(64 << 20, buffer.size());
        assertTrue(buffer.address() > 1L << 32);
        buffer.write(8, Span.of(input(comm.rank())), CudaStream.DEFAULT);
        Span all = buffer.span(DataType.FLOAT32);
        comm.registerBuffer(all);
        comm.allReduce(all.slice(2, COUNT),
            Span.ofAddress(buffer.address() + 8000, COUNT, DataType.FLOAT32), Op.SUM);
        comm.unregisterBuffer(all);
        float[] result = poisoned(COUNT);
        buffer.read(8000, Span.of(result), CudaStream.DEFAULT);
        assertArrayEquals(reduced(Op.SUM), result, 0);
      }
    });
  }

  @Test
  public void gatherScatterAndBroadcast() throws Exception {
    Ranks.run(RANKS, comm -> {
      int rank = comm.rank();
      float[] all = poisoned(RANKS * COUNT);
      comm.allGather(Span.of(input(rank)), Span.of(all));
      for (int r = 0; r < RANKS; ++r) {
        assertArrayEquals(input(r), Arrays.copyOfRange(all, r * COUNT, (r + 1) * COUNT), 0);
      }
      int size = COUNT / RANKS;
      float[] part = poisoned(size);
      comm.reduceScatter(Span.of(input(rank)), Span.of(part), Op.MIN);
      assertArrayEquals(
          Arrays.copyOfRange(reduced(Op.MIN), rank * size, (rank + 1) * size), part, 0);

      float[] data = input(rank);
      comm.broadcast(Span.of(data), 1);
      assertArrayEquals(input(1), data, 0);
      comm.broadcast(rank == 2 ? Span.of(input(2)) : null, Span.of(data), 2, CudaStream.DEFAULT);
      assertArrayEquals(input(2), data, 0);
    });
  }

  @Test
  public void rootedCallsAndAlltoall() throws Exception {
    Ranks.run(RANKS, comm -> {
      int rank = comm.rank();
      boolean root = rank == 1;
      Span own = Span.of(input(rank));
      float[] output = poisoned(COUNT);
      comm.reduce(own, Span.of(output), Op.PROD, 1);
      assertArrayEquals(root ? reduced(Op.PROD) : poisoned(COUNT), output, 0);

      float[] all = poisoned(RANKS * COUNT);
      comm.gather(own, root ? Span.of(all) : null, 1);
      for (int r = 0; root && r < RANKS; ++r) assertArrayEquals(input(r), part(all, r), 0);

      float[] share = poisoned(COUNT / RANKS);
      comm.scatter(root ? own : null, Span.of(share), 1);
      assertArrayEquals(part(input(1), rank), share, 0);

      float[] shares = poisoned(COUNT);
      comm.alltoall(own, Span.of(shares));
      for (int r = 0; r < RANKS; ++r) assertArrayEquals(part(input(r), rank), part(shares, r), 0);
    });
  }

  private static float[] part(float[] whole, int rank) {
    int size = whole.length / RANKS;
    return Arrays.copyOfRange(whole, rank * size, (rank + 1) * size);
  }

  @Test
  public void shortsAndBooleans() throws Exception {
    Map<Op, IntBinaryOperator> steps = Map.of(Op.BAND,
        (a, b) -> a & b, Op.BOR, (a, b) -> a | b, Op.BXOR, (a, b) -> a ^ b, Op.MAX, Math::max);
    int[][] values = new int[RANKS][];
    Arrays.setAll(values, rank -> new Random(rank).ints(COUNT, -32768, 32768).toArray());
    Ranks.run(RANKS, comm -> {
      short[] shorts = new short[COUNT];
      boolean[] flags = new boolean[COUNT];
      for (int i = 0; i < COUNT; ++i) {
        shorts[i] = (short) values[comm.rank()][i];
        flags[i] = (shorts[i] & 1) == 1;
      }
      for (Op op : EnumSet.copyOf(steps.keySet())) {
        for (DataType type : EnumSet.of(DataType.BOOL, DataType.INT16, DataType.UINT16)) {
          int mask = type == DataType.BOOL ? 1 : type == DataType.UINT16 ? 0xffff : -1;
          short[] expected = new short[COUNT];
          short[] output = new short[COUNT];
          boolean[] outputFlags = new boolean[COUNT];
          for (int i = 0; i < COUNT; ++i) {
            int result = values[0][i] & mask;
            for (int r = 1; r < RANKS; ++r)
              result = steps.get(op).applyAsInt(result, values[r][i] & mask);
            expected[i] = (short) result;
            output[i] = (short) ~result;
            outputFlags[i] = result == 0;
          }
          if (type == DataType.BOOL) {
            comm.allReduce(Span.of(flags), Span.of(outputFlags), op);
            for (int i = 0; i < COUNT; ++i) output[i] = (short) (outputFlags[i] ? 1 : 0);
          } else {
            comm.allReduce(Span.of(shorts, type), Span.of(output, type), op);
          }
          assertArrayEquals(op + " of " + type, expected, output);
        }
      }
    });
  }

  @Test
  public void transpose() throws Exception {
    Ranks.run(RANKS, comm -> {
      int columns = 2;
      int rows = COUNT / columns / RANKS;
      float[] output = poisoned(COUNT);
      comm.alltoallTranspose(Span.of(input(comm.rank())), Span.of(output), columns);
      for (int source = 0; source < RANKS; ++source) {
        float[] input = input(source);
        for (int i = 0; i < rows * columns; ++i) {
          assertEquals(input[comm.rank() * rows * columns + i],
              output[(i / columns * RANKS + source) * columns + i % columns], 0);
        }
      }
    });
  }

  @Test
  public void fusedNorm() throws Exception {
    Ranks.run(RANKS, comm -> {
      int hidden = COUNT / 2;
      float[] weight = Arrays.copyOf(input(8), hidden);
      float[] residual = input(9);
      float[] output = poisoned(COUNT);
      float[] sum = reduced(Op.SUM);
      double[] squares = new double[2];
      for (int i = 0; i < COUNT; ++i) {
        sum[i] += residual[i];
        squares[i / hidden] += (double) sum[i] * sum[i];
      }
      comm.allReduceRmsNorm(Span.of(input(comm.rank())), Span.of(residual), Span.of(weight), 0.25f,
          Span.of(output), Span.of(residual));
      assertArrayEquals(sum, residual, 0);
      for (int i = 0; i < COUNT; ++i) {
        assertEquals(sum[i] / Math.sqrt(squares[i / hidden] / hidden + 0.25) * weight[i % hidden],
            output[i], 1e-5);
      }
    });
  }

  /** The first row's sum is (3, -3), so with an epsilon of 7 it is divided by 4. */
  @Test
  public void fusedNormInOtherForms() throws Exception {
    Ranks.run(2, comm -> {
      float[] data = {1.5f, -1.5f, 0, 0};
      float[] sum = poisoned(4);
      float[] scales = poisoned(2);
      byte[] codes = {9, 9, 9, 9};
      Span quantized = Span.of(codes).as(DataType.FLOAT8_E4M3);
      Norm norm = Norm.rms(Span.of(new float[] {6, 13}), 7).withWeightOffset(1);
      Span rows = Span.of(data);
      comm.allReduceNorm(
          rows, null, norm.withFp8PerRow(quantized, Span.of(scales)), rows, Span.of(sum));
      assertArrayEquals(new float[] {3, -3, 0, 0}, sum, 0);
      assertArrayEquals(new float[] {5.25f, -10.5f, 0, 0}, data, 0);
      assertArrayEquals(new float[] {10.5f / 448, 1f / (448 * 512)}, scales, 0);
      assertArrayEquals(new byte[] {0x76, (byte) 0xfe, 0, 0}, codes);

      Span scale = Span.of(new float[] {5.25f / 256});
      comm.allReduceNorm(
          Span.of(new float[4]), Span.of(sum), norm.withStaticFp8(quantized, scale), rows, null);
      assertArrayEquals(new byte[] {0x78, (byte) 0xfe, 0, 0}, codes);
      assertThrows(AllfoldException.InvalidArgument.class,
          () -> comm.allReduceNorm(rows, null, norm.withFp8PerRow(quantized, scale), rows, null));
      assertThrows(AllfoldException.InvalidArgument.class,
          () -> comm.allReduceNorm(rows, null, norm, rows, rows));
    });
  }
}
