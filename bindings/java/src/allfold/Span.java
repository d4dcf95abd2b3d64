package allfold;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.ShortBuffer;
import java.util.Objects;

/**
 * An immutable view of elements in an array, an NIO buffer or a {@link DeviceBuffer}: what
 * collectives read and write. It keeps its memory from being collected, and may be reused.
 *
 * <p>Direct and device buffers are used where they lie. An array is copied before a call, and
 * written only if the call succeeds.
 */
public final class Span {
  /**
   * The memory behind a span.
   *
   * @param owner a primitive array, a direct buffer, a device buffer's handle, or null
   * @param device null if it is not known
   */
  record
      Memory(Object owner, boolean isArray, Device device, boolean readOnly, boolean nativeOrder) {}

  final Memory memory;

  /** An address, or for an array the offset in bytes. */
  final long start;

  private final long count;
  private final DataType type;

  Span(Memory memory, long start, long count, DataType type) {
    if (!memory.nativeOrder && type.size() > 1) {
      throw AllfoldException.invalid(
          "the buffer's byte order is not this machine's; call order(ByteOrder.nativeOrder())");
    }
    this.memory = memory;
    this.start = start;
    this.count = count;
    this.type = type;
  }

  /** Views an array as {@link DataType#BOOL}. */
  public static Span of(boolean[] array) {
    return ofArray(array, array.length, DataType.BOOL);
  }

  /** Views an array as {@link DataType#INT8}. */
  public static Span of(byte[] array) {
    return ofArray(array, array.length, DataType.INT8);
  }

  /** Views an array as one of the 16-bit types, such as {@link DataType#INT16}. */
  public static Span of(short[] array, DataType type) {
    return of(ShortBuffer.wrap(array), type);
  }

  /** Views an array as {@link DataType#INT32}. */
  public static Span of(int[] array) {
    return ofArray(array, array.length, DataType.INT32);
  }

  /** Views an array as {@link DataType#INT64}. */
  public static Span of(long[] array) {
    return ofArray(array, array.length, DataType.INT64);
  }

  /** Views an array as {@link DataType#FLOAT32}. */
  public static Span of(float[] array) {
    return ofArray(array, array.length, DataType.FLOAT32);
  }

  /** Views an array as {@link DataType#FLOAT64}. */
  public static Span of(double[] array) {
    return ofArray(array, array.length, DataType.FLOAT64);
  }

  /**
   * Views a byte, int, long, float or double buffer from its present position to its present
   * limit, which no call moves. The type is that of the matching array.
   */
  public static Span of(Buffer buffer) {
    if (buffer instanceof ShortBuffer) {
      throw AllfoldException.invalid(
          "a ShortBuffer needs a type: INT16, UINT16, FLOAT16 or BFLOAT16");
    }
    return ofBuffer(buffer);
  }

  /**
   * Views a buffer's bytes, from its position to its limit, as elements of {@code type}. Elements
   * wider than a byte need a buffer in {@link ByteOrder#nativeOrder}.
   */
  public static Span of(Buffer buffer, DataType type) {
    if (buffer instanceof ShortBuffer && type.size() != Short.BYTES) {
      throw AllfoldException.invalid("shorts hold INT16, UINT16, FLOAT16 or BFLOAT16, not " + type);
    }
    return ofBuffer(buffer).as(type);
  }

  /**
   * Views memory that another library owns, on the communicator's device. <b>Unchecked:</b> the
   * caller answers for its size and its lifetime.
   */
  public static Span ofAddress(long address, long count, DataType type) {
    if (count < 0 || count > Long.MAX_VALUE / type.size()) {
      throw AllfoldException.invalid("count " + count + " is out of range");
    }
    return new Span(new Memory(null, false, null, false, true), address, count, type);
  }

  /** Returns the number of elements. */
  public long count() {
    return count;
  }

  /** Returns the type of the elements. */
  public DataType type() {
    return type;
  }

  /** Returns the size in bytes. */
  public long size() {
    return count * type.size();
  }

  /**
   * Views {@code count} elements from {@code offset}.
   *
   * @throws IndexOutOfBoundsException if they are not all in this span
   */
  public Span slice(long offset, long count) {
    Objects.checkFromIndexSize(offset, count, this.count);
    return new Span(memory, start + offset * type.size(), count, type);
  }

  /** Views the same bytes as another type, whose size must divide them. */
  public Span as(DataType type) {
    if (size() % type.size() != 0) {
      throw AllfoldException.invalid(size() + " bytes are not a whole number of " + type);
    }
    return new Span(memory, start, size() / type.size(), type);
  }

  @Override
  public String toString() {
    return type + "[" + count + "]";
  }

  /** Throws unless this has {@code count} elements of {@code type}. */
  void require(String name, DataType type, long count) {
    if (this.type == type && this.count == count)
      return;
    throw AllfoldException.invalid(
        name + " is " + this + ", but must be " + type + "[" + count + "]");
  }

  /** Returns into how many parts of {@code part} elements this divides. */
  long divide(String name, long part, String partName) {
    if (part > 0 && count % part == 0)
      return count / part;
    throw AllfoldException.invalid(name + " has " + count + " elements, which " + partName + ", "
        + part + ", does not divide");
  }

  /** The library sees only copies of arrays, so it cannot tell this itself. */
  boolean sharesArrayElementsWith(Span other) {
    return memory.isArray && memory.owner == other.memory.owner
        && start < other.start + other.size() && other.start < start + size();
  }

  private static Span ofArray(Object array, int length, DataType type) {
    return new Span(new Memory(array, true, Device.CPU, false, true), 0, length, type);
  }

  private static Span ofBuffer(Buffer buffer) {
    Layout layout = Layout.of(Objects.requireNonNull(buffer, "buffer"));
    // No other thread can move a slice's position or limit.
    Buffer slice = buffer.slice();
    boolean direct = slice.isDirect();
    if (!direct && !slice.hasArray()) {
      throw AllfoldException.invalid("the buffer is not direct, and has no accessible array");
    }
    Memory memory = new Memory(direct ? slice : slice.array(), !direct, Device.CPU,
        slice.isReadOnly(), layout.order == ByteOrder.nativeOrder());
    long start = direct ? Capi.address_of(slice) : (long) slice.arrayOffset() * layout.type.size();
    return new Span(memory, start, slice.remaining(), layout.type);
  }

  private record Layout(DataType type, ByteOrder order) {
    static Layout of(Buffer buffer) {
      if (buffer instanceof FloatBuffer b)
        return new Layout(DataType.FLOAT32, b.order());
      if (buffer instanceof ByteBuffer b)
        return new Layout(DataType.INT8, b.order());
      if (buffer instanceof ShortBuffer b)
        return new Layout(DataType.FLOAT16, b.order());
      if (buffer instanceof IntBuffer b)
        return new Layout(DataType.INT32, b.order());
      if (buffer instanceof LongBuffer b)
        return new Layout(DataType.INT64, b.order());
      if (buffer instanceof DoubleBuffer b)
        return new Layout(DataType.FLOAT64, b.order());
      throw AllfoldException.invalid("no data type matches a CharBuffer");
    }
  }
}
