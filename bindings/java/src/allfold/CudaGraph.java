package allfold;

import java.util.Set;

/** Captured GPU work. It keeps the communicators and buffers in it from being collected. */
public final class CudaGraph implements AutoCloseable {
  private final Handle[] used;
  private final Handle handle;

  CudaGraph(long pointer, Set<Handle> used) {
    this.used = used.toArray(Handle[] ::new);
    handle = new Handle("graph", pointer, Capi::allfold_graph_free);
  }

  /**
   * Puts one replay on {@code stream}.
   *
   * @throws IllegalStateException if a communicator or buffer in the graph has been closed
   */
  public void launch(CudaStream stream) {
    int entered = 0;
    try (Call call = new Call(handle, Device.AUTO, stream)) {
      for (; entered < used.length; ++entered) used[entered].enter(Handle.BRIEF);
      Capi.allfold_graph_launch(call.self, call.stream);
    } finally {
      while (entered > 0) used[--entered].leave(Handle.BRIEF);
    }
  }

  /** Releases the graph. Replays already launched still run. */
  @Override
  public void close() {
    handle.close();
  }
}
