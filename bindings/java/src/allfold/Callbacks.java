package allfold;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.BiConsumer;
import java.util.function.LongConsumer;

/** What runtime.c calls. */
final class Callbacks {
  private static final Map<Long, BiConsumer<LogLevel, String>> HOOKS = new ConcurrentHashMap<>();
  private static final AtomicLong LAST_HOOK = new AtomicLong();
  private static final ThreadLocal<Handle> WATCHED = new ThreadLocal<>();

  private Callbacks() {}

  /** Returns the hook's number, or 0 for null. */
  static long add(BiConsumer<LogLevel, String> hook) {
    if (hook == null)
      return 0;
    long number = LAST_HOOK.incrementAndGet();
    HOOKS.put(number, hook);
    return number;
  }

  static void remove(long number) {
    HOOKS.remove(number);
  }

  static void log(long number, int level, byte[] message) {
    BiConsumer<LogLevel, String> hook = HOOKS.get(number);
    if (hook == null)
      return;
    try {
      hook.accept(LogLevel.of(level), Text.decode(message));
    } catch (RuntimeException | Error thrown) {
      Thread thread = Thread.currentThread();
      thread.getUncaughtExceptionHandler().uncaughtException(thread, thrown);
    }
  }

  /** Makes a call that may wait inside another communicator, where an abort cannot reach. */
  static void runUntilClosed(Handle handle, LongConsumer call) {
    WATCHED.set(handle);
    try {
      handle.run(Handle.BLOCKING, call);
    } finally {
      WATCHED.remove();
    }
  }

  static boolean interrupted() {
    Handle watched = WATCHED.get();
    return Thread.currentThread().isInterrupted() || (watched != null && watched.isClosed());
  }
}
