package allfold;

import java.lang.ref.Reference;
import java.util.Objects;

/** Holds everything that one C call uses, from its start until it is closed. */
final class Call implements AutoCloseable {
  /** A span in use. {@code copy} is the C buffer that stands in for an array, or 0. */
  private record Use(Span span, long address, long copy, boolean written, Use next) {}

  /** The C pointer of the object called. */
  final long self;

  /** The {@code cudaStream_t}. */
  final long stream;

  private final Handle target;
  private final CudaStream queue;
  private final Device device;
  private Use uses;

  /** Every span of the call must be on {@code device}. */
  Call(Handle target, Device device, CudaStream queue) {
    this.target = target;
    this.device = device;
    this.queue = Objects.requireNonNull(queue, "stream");
    stream = queue.enter();
    try {
      self = target.enter(Handle.BLOCKING);
    } catch (IllegalStateException closed) {
      queue.leave();
      throw closed;
    }
  }

  /** Returns an address from which to read the span. */
  long read(String name, Span span) {
    long address = use(name, span, false);
    if (uses.copy != 0)
      copy(uses, false);
    return address;
  }

  /** Returns an address at which to write the span. */
  long write(String name, Span span) {
    if (span.memory.readOnly())
      throw AllfoldException.invalid(name + " is read-only");
    return use(name, span, true);
  }

  /** Follows a successful C call: delivers the outputs that are arrays. */
  void finish() {
    for (Use use = uses; use != null; use = use.next) {
      if (use.written && use.copy != 0)
        copy(use, true);
    }
  }

  /** As {@link #finish}, for a collective, whose memory a graph may go on using. */
  void finish(Registrations registrations) {
    finish();
    if (!device.isCuda())
      return;
    queue.noteUse(target);
    for (Use use = uses; use != null; use = use.next) {
      if (use.span.memory.owner() instanceof Handle buffer) {
        queue.noteUse(buffer);
        registrations.noteUse(buffer);
      }
    }
  }

  @Override
  public void close() {
    for (Use use = uses; use != null; use = use.next) {
      if (use.copy != 0)
        Capi.allfold_buffer_free(use.copy);
      if (use.span.memory.owner() instanceof Handle buffer)
        buffer.leave(Handle.BRIEF);
      Reference.reachabilityFence(use.span.memory.owner());
    }
    target.leave(Handle.BLOCKING);
    queue.leave();
  }

  private long use(String name, Span span, boolean written) {
    Span.Memory memory = span.memory;
    if (memory.device() != null && memory.device().ordinal() != device.ordinal()) {
      throw AllfoldException.invalid(
          name + " is on " + memory.device() + ", but must be on " + device);
    }
    if (memory.owner() instanceof Handle buffer)
      buffer.enter(Handle.BRIEF);
    long address = memory.isArray() ? 0 : span.start;
    long copy = 0;
    if (memory.isArray() && span.count() != 0) {
      copy =
          Handle.output(out -> Capi.allfold_buffer_new(Capi.ALLFOLD_DEVICE_CPU, span.size(), out));
      address = Capi.allfold_buffer_get_data(copy);
    }
    uses = new Use(span, address, copy, written, uses);
    return address;
  }

  private static void copy(Use use, boolean toArray) {
    Span span = use.span;
    Capi.copy_array(span.memory.owner(), span.start, span.size(), use.address, toArray);
  }
}
