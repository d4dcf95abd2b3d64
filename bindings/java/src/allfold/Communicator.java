package allfold;

import static allfold.Handle.BLOCKING;
import static allfold.Handle.BRIEF;

import java.time.Duration;
import java.util.Objects;
import java.util.Optional;
import java.util.OptionalInt;
import java.util.concurrent.TimeUnit;
import java.util.function.BiConsumer;
import java.util.function.Supplier;

/**
 * One rank's end of a set of ranks.
 *
 * <p>Every rank makes the <i>collective</i> calls, in the same order. On the CPU a collective on
 * data blocks. On a GPU it is put on its stream, by default {@link CudaStream#DEFAULT}, and a
 * failure shows at a later call or at {@link #await}. Its spans must be on this device.
 *
 * <p>Interrupting a thread that is blocked here, or joining, makes the call throw {@link
 * AllfoldException.Aborted} and leaves the thread's interrupt status set. Except in {@link #await},
 * it also aborts the communicator.
 */
public final class Communicator extends Messaging implements AutoCloseable {
  /** A C call that takes a handle and has one output. */
  private interface Fill {
    void run(long pointer, long[] output);
  }

  /** More than the library passes on. */
  private static final int REASON_LENGTH = 4096;

  private final BiConsumer<LogLevel, String> logger;

  private Communicator(long pointer, BiConsumer<LogLevel, String> logger, long hookNumber) {
    super(pointer, new Ledger(Capi.allfold_comm_get_device(pointer) != Capi.ALLFOLD_DEVICE_CPU),
        () -> Callbacks.remove(hookNumber));
    this.logger = logger;
  }

  /** Joins the {@code worldSize} ranks that hold {@code id}. Collective. */
  public static Communicator join(UniqueId id, int rank, int worldSize, Config config) {
    return make(
        config, null, (c, out) -> Capi.allfold_comm_new(id.toBytes(), rank, worldSize, c, out));
  }

  /** Joins at the host and port where rank 0 listens. Collective. */
  public static Communicator join(String host, int port, int rank, int worldSize, Config config) {
    if (port < 1 || port > 65535)
      throw AllfoldException.invalid("port " + port + " is not from 1 to 65535");
    return make(config, null,
        (c, out) -> Capi.allfold_comm_new_from_address(host, port, rank, worldSize, c, out));
  }

  /** Joins the ranks that {@code allfold run}, torchrun, mpirun or srun started. Collective. */
  public static Communicator fromEnv(Config config) {
    return make(config, null, Capi::allfold_comm_new_from_env);
  }

  /** As {@link #fromEnv(Config)}, with {@link Config#DEFAULT}. */
  public static Communicator fromEnv() {
    return fromEnv(Config.DEFAULT);
  }

  /**
   * Makes a communicator of these ranks, numbered in ascending order. Every rank passes the same
   * list, and those not in it get nothing. The group may outlive its parent. Collective.
   */
  public Optional<Communicator> group(Config config, int... ranks) {
    return Optional.ofNullable(handle.get(BLOCKING,
        comm
        -> make(config, logger,
            (c, out) -> Capi.allfold_comm_new_group(comm, ranks, ranks.length, c, out))));
  }

  /** As {@link #group(Config, int...)}, with this communicator's settings. */
  public Optional<Communicator> group(int... ranks) {
    return group(Config.DEFAULT, ranks);
  }

  /** After a failure, makes a communicator of the ranks that are alive and make this call. */
  public Communicator survivors(Config config) {
    return handle.get(BLOCKING,
        comm
        -> make(config, logger, (c, out) -> Capi.allfold_comm_new_from_survivors(comm, c, out)));
  }

  /** As {@link #survivors(Config)}, with this communicator's settings. */
  public Communicator survivors() {
    return survivors(Config.DEFAULT);
  }

  /** Returns this rank's number. */
  public int rank() {
    return handle.get(BRIEF, comm -> rank);
  }

  /** Returns the number of ranks. */
  public int worldSize() {
    return handle.get(BRIEF, comm -> worldSize);
  }

  /** Returns the CPU or a CUDA device. */
  public Device device() {
    return handle.get(BRIEF, comm -> device);
  }

  /** Returns the number that {@code rank} had in the communicator this one was made from. */
  public int parentRank(int rank) {
    return (int) query((comm, out) -> Capi.allfold_comm_get_parent_rank(comm, rank, out));
  }

  /** Returns the number that {@code rank} has in {@code other}, which descends from one join. */
  public OptionalInt translateRank(int rank, Communicator other) {
    long found = other.handle.get(
        BRIEF, to -> query((comm, out) -> Capi.allfold_comm_translate_rank(comm, rank, to, out)));
    return found == Capi.ALLFOLD_RANK_NONE ? OptionalInt.empty() : OptionalInt.of((int) found);
  }

  /** Throws the communicator's first failure, if it has had one. */
  public void check() {
    handle.run(BRIEF, Capi::allfold_comm_check);
  }

  /** Waits until {@code stream} is idle and its results are good, or throws the failure. */
  public void await(CudaStream stream) {
    awaitMillis(stream, -1);
  }

  /** As {@link #await(CudaStream)}, but returns false if the timeout passes first. */
  public boolean await(CudaStream stream, Duration timeout) {
    return awaitMillis(stream, Math.max(0, TimeUnit.MILLISECONDS.convert(timeout)));
  }

  /**
   * Fails the communicator on every rank, which releases blocked calls. The start of the reason,
   * which may be null, becomes part of their error. Does nothing to one that has failed or is
   * closed.
   */
  public void abort(String reason) {
    String text = reason == null
        ? null
        : reason.substring(0, Math.min(reason.length(), REASON_LENGTH)).replace('\0', ' ');
    try {
      handle.run(BRIEF, comm -> Capi.allfold_comm_abort(comm, text));
    } catch (IllegalStateException closed) {
      // There is nothing left to fail.
    }
  }

  /** Releases the workspace and the registrations until a {@link #restart}. Collective. */
  public void shutdown() {
    handle.run(BLOCKING, comm -> {
      ledger.collect(true);
      Capi.allfold_comm_shutdown(comm);
    });
    registrations.clear();
  }

  /** Undoes a shutdown. Collective. */
  public void restart() {
    handle.run(BLOCKING, Capi::allfold_comm_restart);
  }

  /** Shuts down each group made from this, at any depth, but not this. Collective. */
  public void shutdownGroups() {
    Callbacks.runUntilClosed(handle, Capi::allfold_comm_shutdown_groups);
  }

  /** Restarts each group made from this, at any depth. Collective. */
  public void restartGroups() {
    Callbacks.runUntilClosed(handle, Capi::allfold_comm_restart_groups);
  }

  /** Returns whether this is between a shutdown and a restart. */
  public boolean isShutDown() {
    return handle.get(BRIEF, Capi::allfold_comm_is_shut_down);
  }

  /**
   * Runs {@code capturing}, which captures graphs, and then registers the buffers of the captured
   * calls, so that large ones replay with no staging copy. Those buffers stay allocated until
   * {@link #clearCaptures}, a shutdown or {@link #close}. Collective.
   */
  public <T> T captureScope(Supplier<T> capturing) {
    return handle.get(BRIEF, comm -> {
      handle.run(BLOCKING, Capi::allfold_comm_begin_capture_scope);
      registrations.setInScope(true);
      try {
        T result = capturing.get();
        handle.run(BLOCKING, Capi::allfold_comm_end_capture_scope);
        return result;
      } catch (Throwable thrown) {
        Capi.allfold_comm_cancel_capture_scope(comm);
        throw thrown;
      } finally {
        registrations.setInScope(false);
      }
    });
  }

  /** Undoes the registrations of all capture scopes. Their graphs still work. Collective. */
  public void clearCaptures() {
    handle.run(BLOCKING, Capi::allfold_comm_clear_captures);
    registrations.clearCaptures();
  }

  /**
   * Spares large calls on {@code data} a staging copy. It stays allocated until {@link
   * #unregisterBuffer}, a shutdown or {@link #close}. It cannot be an array. Collective.
   */
  public void registerBuffer(Span data) {
    try (Call call = new Call(handle, device, CudaStream.DEFAULT)) {
      Capi.allfold_comm_register_buffer(call.self, call.read("data", fixed(data)), data.size());
      registrations.add(data);
    }
  }

  /** Undoes one {@link #registerBuffer}. Collective. */
  public void unregisterBuffer(Span data) {
    handle.run(BLOCKING, comm -> Capi.allfold_comm_unregister_buffer(comm, fixed(data).start));
    registrations.remove(data);
  }

  /** Returns the route of a call with the C API's {@code count}, the same on every rank. */
  public Route route(Collective collective, long count, DataType type) {
    long[] route = new long[3];
    handle.run(BRIEF,
        comm -> Capi.allfold_comm_get_route(comm, collective.number, count, type.number, route));
    return new Route(Backend.of(route[0]), Algorithm.of(route[1]), Capi.text_at(route[2]));
  }

  /** Returns this rank's traffic on one route. */
  public Counters counters(Backend backend, Algorithm algorithm) {
    long[] bytes = new long[1];
    long calls = query(
        (comm, out)
            -> Capi.allfold_comm_get_counters(comm, backend.number, algorithm.number, out, bytes));
    return new Counters(calls, bytes[0]);
  }

  /**
   * Returns how long this rank's collectives and messages have waited for {@code peer}, in all. It
   * grows during a wait, so the peer whose time grows fastest on most ranks is the straggler.
   */
  public Duration waitTime(int peer) {
    return Duration.ofNanos(query((comm, out) -> Capi.allfold_comm_get_wait_time(comm, peer, out)));
  }

  /** Returns how many finished calls and replays ran on registered or symmetric buffers. */
  public long directCalls() {
    return query(Capi::allfold_comm_get_direct_calls);
  }

  /**
   * Releases this rank's end, and needs no peer, though it may give data that is on its way a
   * moment to leave. If another thread is in a collective call or in {@link #await}, the
   * communicator is aborted, and freed as that call returns. On the CPU, requests that are not done
   * fail.
   */
  @Override
  public void close() {
    handle.close();
  }

  /** Returns null for a rank that is left out of a group. */
  private static Communicator make(
      Config config, BiConsumer<LogLevel, String> parentHook, Fill join) {
    Objects.requireNonNull(config, "config");
    BiConsumer<LogLevel, String> hook = config.logger != null ? config.logger : parentHook;
    long hookNumber = Callbacks.add(hook);
    long[] comm = new long[1];
    try {
      config.withNative(hookNumber, pointer -> join.run(pointer, comm));
    } finally {
      if (comm[0] == 0)
        Callbacks.remove(hookNumber);
    }
    return comm[0] == 0 ? null : new Communicator(comm[0], hook, hookNumber);
  }

  private static Span fixed(Span data) {
    if (!data.memory.isArray())
      return data;
    throw AllfoldException.invalid("an array has no fixed address to register");
  }

  private long query(Fill getter) {
    return handle.get(BRIEF, comm -> Handle.output(out -> getter.run(comm, out)));
  }

  private boolean awaitMillis(CudaStream stream, long timeout) {
    try (Call call = new Call(handle, device, stream)) {
      ledger.collect(true);
      return Handle.output(out -> Capi.allfold_comm_wait(call.self, call.stream, timeout, out))
          != 0;
    }
  }
}
