package allfold;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;

/** Runs ranks as threads. */
public final class Ranks {
  /** One rank's part of a test. */
  public interface Body<T> {
    void run(T subject) throws Exception;
  }

  private Ranks() {}

  static Config.Builder cpu() {
    return Config.builder().device(Device.CPU).option("timeout", "60s");
  }

  static Communicator alone() {
    return Communicator.join(UniqueId.generate(), 0, 1, cpu().build());
  }

  static void run(int count, Body<Communicator> body) throws Exception {
    run(count, cpu().build(), body);
  }

  /** Joins {@code count} ranks, and runs {@code body} on each. */
  public static void run(int count, Config config, Body<Communicator> body) throws Exception {
    UniqueId id = UniqueId.generate();
    each(count, rank -> {
      try (Communicator comm = Communicator.join(id, rank, count, config)) {
        body.run(comm);
      }
    });
  }

  /** Reports every rank's failure, since the first may only be the echo of another. */
  static void each(int count, Body<Integer> body) throws Exception {
    List<FutureTask<?>> tasks = new ArrayList<>();
    for (int i = 0; i < count; ++i) {
      int rank = i;
      tasks.add(start(() -> {
        body.run(rank);
        return null;
      }));
    }
    AssertionError failure = new AssertionError("a rank failed");
    for (FutureTask<?> task : tasks) {
      try {
        task.get(120, TimeUnit.SECONDS);
      } catch (ExecutionException thrown) {
        failure.addSuppressed(thrown.getCause());
      }
    }
    if (failure.getSuppressed().length > 0)
      throw failure;
  }

  static <T> FutureTask<T> start(Callable<T> work) {
    FutureTask<T> task = new FutureTask<>(work);
    Thread thread = new Thread(task);
    thread.setDaemon(true);
    thread.start();
    return task;
  }
}
