package allfold;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** Memory on a GPU or the CPU, outside the Java heap. */
public final class DeviceBuffer implements AutoCloseable {
  private final Handle handle;
  private final Device device;

  private DeviceBuffer(long pointer, Device device) {
    handle = new Handle("device buffer", pointer, Capi::allfold_buffer_free);
    this.device = device;
  }

  /** Allocates {@code size} bytes, not initialised, and aligned to 256. */
  public static DeviceBuffer allocate(Device device, long size) {
    if (size < 0)
      throw AllfoldException.invalid("size " + size + " is negative");
    return new DeviceBuffer(
        Handle.output(out -> Capi.allfold_buffer_new(device.ordinal(), size, out)), device);
  }

  /**
   * Allocates {@code size} bytes that the other ranks of {@code comm} map. Large calls need no
   * staging copy where every rank's data is in such buffers. It may outlive {@code comm}, and each
   * rank closes its own when it likes. Collective.
   */
  public static DeviceBuffer allocateSymmetric(Communicator comm, long size) {
    if (size < 0)
      throw AllfoldException.invalid("size " + size + " is negative");
    long pointer = comm.handle.get(Handle.BLOCKING,
        self -> Handle.output(out -> Capi.allfold_buffer_new_symmetric(self, size, out)));
    return new DeviceBuffer(pointer, comm.device);
  }

  /** Returns where the memory lives. */
  public Device device() {
    return device;
  }

  /** Returns the size in bytes. */
  public long size() {
    return handle.get(Handle.BRIEF, Capi::allfold_buffer_get_size);
  }

  /** Returns the address, for other libraries. It is valid while this is open and reachable. */
  public long address() {
    return handle.get(Handle.BRIEF, Capi::allfold_buffer_get_data);
  }

  /** Views the whole buffer as elements of {@code type}, whose size must divide the buffer's. */
  public Span span(DataType type) {
    var memory = new Span.Memory(handle, false, device, false, true);
    return new Span(memory, address(), size(), DataType.UINT8).as(type);
  }

  /**
   * Views a buffer on the CPU in place, in the machine's byte order. The memory stays allocated
   * until the view has been collected, even if this is closed.
   */
  public ByteBuffer asByteBuffer() {
    if (device.isCuda())
      throw AllfoldException.invalid("the buffer is on " + device + "; use read and write");
    long size = size();
    if (size > Integer.MAX_VALUE)
      throw AllfoldException.invalid("a ByteBuffer cannot have " + size + " bytes");
    if (size == 0)
      return ByteBuffer.allocateDirect(0).order(ByteOrder.nativeOrder());
    Handle held = handle;
    return held.get(Handle.BRIEF, self -> {
      var view = (ByteBuffer) Capi.bytes_at(Capi.allfold_buffer_get_data(self), size);
      held.retain();
      Handle.CLEANER.register(view, () -> held.leave(Handle.BRIEF));
      return view.order(ByteOrder.nativeOrder());
    });
  }

  /** Copies host memory to the buffer's start, after the work on the default stream. */
  public void write(Span source) {
    write(0, source, CudaStream.DEFAULT);
  }

  /** Copies host memory to a byte offset, after the work on {@code stream}, and waits. */
  public void write(long offset, Span source, CudaStream stream) {
    try (Call call = new Call(handle, Device.CPU, stream)) {
      Capi.allfold_buffer_write(
          call.self, offset, call.read("source", source), source.size(), call.stream);
    }
  }

  /** Fills host memory from the buffer's start, after the work on the default stream. */
  public void read(Span destination) {
    read(0, destination, CudaStream.DEFAULT);
  }

  /** Fills host memory from a byte offset, after the work on {@code stream}, and waits. */
  public void read(long offset, Span destination, CudaStream stream) {
    try (Call call = new Call(handle, Device.CPU, stream)) {
      Capi.allfold_buffer_read(call.self, offset, destination.size(), call.stream,
          call.write("destination", destination));
      call.finish();
    }
  }

  /**
   * Frees the memory, as soon as no call uses it and no communicator has it registered. On a GPU
   * freeing waits for all work on the device.
   */
  @Override
  public void close() {
    handle.close();
  }
}
