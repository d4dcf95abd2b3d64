package allfold;

import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;

/**
 * Keeps allocated the memory that a communicator has registered, even if its owner closes it:
 * peers have it mapped, and a new buffer at the same address would pass for it.
 */
final class Registrations {
  private final List<Span> buffers = new ArrayList<>();
  private final Set<Handle> captured = new HashSet<>();
  private volatile boolean inScope;

  /** The span must be in use by a call. */
  synchronized void add(Span span) {
    if (span.memory.owner() instanceof Handle buffer)
      buffer.retain();
    buffers.add(span);
  }

  synchronized void remove(Span span) {
    for (int i = 0; i < buffers.size(); ++i) {
      if (buffers.get(i).start == span.start) {
        release(buffers.remove(i));
        return;
      }
    }
  }

  void setInScope(boolean inScope) {
    this.inScope = inScope;
  }

  /** The buffer must be in use by a call. */
  void noteUse(Handle buffer) {
    if (!inScope)
      return;
    synchronized (this) {
      if (captured.add(buffer))
        buffer.retain();
    }
  }

  synchronized void clearCaptures() {
    captured.forEach(buffer -> buffer.leave(Handle.BRIEF));
    captured.clear();
  }

  synchronized void clear() {
    clearCaptures();
    buffers.forEach(Registrations::release);
    buffers.clear();
  }

  private static void release(Span span) {
    if (span.memory.owner() instanceof Handle buffer)
      buffer.leave(Handle.BRIEF);
  }
}
