package allfold;

import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.time.Duration;
import java.util.concurrent.TimeUnit;

/**
 * Messages that are on their way. Leave their spans alone until it is done or joined. Their memory
 * stays allocated for as long as they need it, whatever the caller drops or closes. An array is
 * copied as the request is made, and written when it is found to be done.
 *
 * <p>On the CPU they start at once. On a GPU a rank's requests are held until one is waited for,
 * tested, joined or closed, or the rank next sends or receives without a request.
 */
public final class Request implements AutoCloseable {
  private final Handle communicator;
  private final Device device;
  private final Ledger ledger;
  private final Ledger.Transfer transfer;
  private final Cleaner.Cleanable cleanable;
  private volatile boolean closed;

  Request(Handle communicator, Device device, Ledger ledger, Ledger.Transfer transfer) {
    this.communicator = communicator;
    this.device = device;
    this.ledger = ledger;
    this.transfer = transfer;
    cleanable = Handle.CLEANER.register(this, () -> ledger.drop(transfer));
  }

  /** Waits until the messages are done, or throws the communicator's failure. */
  public void await() {
    awaitMillis(-1);
  }

  /** As {@link #await()}, but returns false if the timeout passes first. */
  public boolean await(Duration timeout) {
    return awaitMillis(Math.max(0, TimeUnit.MILLISECONDS.convert(timeout)));
  }

  /** Returns whether the messages are done. */
  public boolean test() {
    return awaitMillis(0);
  }

  /** Makes later work on the stream follow the messages, without waiting. On the CPU it waits. */
  public void join(CudaStream stream) {
    if (closed || !device.isCuda() || transfer.isDone()) {
      await();
      return;
    }
    try (Call call = new Call(communicator, device, stream)) {
      ledger.join(transfer, call.stream);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  /**
   * Gives the request up, which neither waits for its messages nor cancels them. A later call on
   * the communicator releases their memory once they are done.
   */
  @Override
  public void close() {
    closed = true;
    cleanable.clean();
  }

  private boolean awaitMillis(long timeout) {
    if (closed)
      throw new IllegalStateException("the request is closed");
    try {
      return transfer.isDone() || communicator.get(Handle.BLOCKING, comm -> {
        boolean done = ledger.await(transfer, timeout);
        ledger.collect(false);
        return done;
      });
    } finally {
      Reference.reachabilityFence(this);
    }
  }
}
