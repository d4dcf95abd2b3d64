package allfold;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotEquals;
import static org.junit.Assert.assertNotNull;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.net.InetAddress;
import java.net.ServerSocket;
import java.time.Duration;
import java.util.List;
import java.util.NoSuchElementException;
import java.util.Optional;
import java.util.OptionalInt;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.junit.Test;

/** Joining, groups, restart, and the failures of peers. */
public class LifecycleTest {
  private static int sum(Communicator comm, int value) {
    int[] data = {value};
    comm.allReduce(Span.of(data));
    return data[0];
  }

  @Test
  public void joinsAtAnAddress() throws Exception {
    int port;
    try (ServerSocket free = new ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"))) {
      port = free.getLocalPort();
    }
    Config config = Ranks.cpu().deterministic(true).option("token", "sésame").build();
    Ranks.each(2, rank -> {
      try (Communicator comm = Communicator.join("127.0.0.1", port, rank, 2, config)) {
        assertEquals(
            List.of(rank, 2, Device.CPU), List.of(comm.rank(), comm.worldSize(), comm.device()));
        assertEquals(3, sum(comm, rank + 1));
      }
    });
  }

  @Test
  public void idsSurviveBothEncodings() {
    UniqueId id = UniqueId.generate();
    assertEquals(id, UniqueId.fromHex(id.toHex()));
    assertEquals(id, UniqueId.fromBytes(id.toBytes()));
    assertNotEquals(id, UniqueId.generate());
  }

  @Test
  public void reportDescribesTheMachine() {
    assertTrue(Allfold.report().contains("NCCL"));
  }

  @Test
  public void groups() throws Exception {
    Ranks.run(3, comm -> {
      try (Communicator pair = comm.group(0, 2).orElse(null)) {
        assertEquals(comm.rank() == 1, pair == null);
        comm.shutdownGroups();
        if (pair != null)
          assertTrue(pair.isShutDown());
        comm.restartGroups();
        if (pair == null)
          return;
        assertEquals(40, sum(pair, 10 * (comm.rank() + 1)));
        assertEquals(2, pair.parentRank(1));
        assertEquals(OptionalInt.of(1), comm.translateRank(2, pair));
        assertEquals(OptionalInt.empty(), comm.translateRank(1, pair));
      }
    });
  }

  @Test
  public void restart() throws Exception {
    Ranks.run(2, comm -> {
      comm.shutdown();
      assertTrue(comm.isShutDown());
      assertThrows(AllfoldException.InvalidState.class, comm::barrier);
      comm.restart();
      assertFalse(comm.isShutDown());
      assertEquals(10, sum(comm, 5));
      assertTrue(comm.await(CudaStream.DEFAULT, Duration.ZERO));
    });
  }

  @Test
  public void survivorsCarryOn() throws Exception {
    Ranks.run(3, comm -> {
      if (comm.rank() == 1)
        return;
      assertEquals(
          OptionalInt.of(1), assertThrows(AllfoldException.PeerLost.class, comm::barrier).rank());
      try (Communicator rest = comm.survivors()) {
        assertEquals(2, rest.parentRank(1));
        assertEquals(4, sum(rest, comm.rank() + 1));
      }
    });
  }

  @Test
  public void abortCarriesItsReason() throws Exception {
    String reason = "naïve \uD83D\uDE00";
    CyclicBarrier told = new CyclicBarrier(2);
    Ranks.run(2, comm -> {
      told.await();
      if (comm.rank() == 1)
        comm.abort(reason);
      var error = assertThrows(AllfoldException.Aborted.class, comm::barrier);
      assertTrue(error.getMessage(), error.getMessage().contains(reason));
      assertThrows(AllfoldException.Aborted.class, comm::check);
      told.await();
    });
  }

  @Test
  public void mismatchAndTimeout() throws Exception {
    Ranks.run(2,
        comm
        -> assertThrows(AllfoldException.Mismatch.class,
            () -> comm.allReduce(Span.of(new int[comm.rank() + 1]))));
    Config hasty = Ranks.cpu().timeout(Duration.ofMillis(50)).build();
    assertThrows(
        AllfoldException.Timeout.class, () -> Communicator.join(UniqueId.generate(), 0, 2, hasty));
  }

  @Test
  public void captureScopeIsCancelledByAnException() {
    try (Communicator comm = Ranks.alone()) {
      assertThrows(
          NoSuchElementException.class, () -> comm.captureScope(Optional.empty()::orElseThrow));
      assertEquals("result", comm.captureScope(() -> "result"));
      comm.clearCaptures();
    }
  }

  @Test
  public void routesAndCounters() throws Exception {
    Ranks.run(2, comm -> {
      Route route = comm.route(Collective.ALL_REDUCE, 5, DataType.INT32);
      assertEquals("host one_shot", route.backend().label() + " " + route.algorithm().label());
      assertFalse(route.reason().isEmpty());
      comm.allReduce(Span.of(new int[5]));
      assertEquals(new Counters(1, 20), comm.counters(route.backend(), route.algorithm()));
      assertEquals(0, comm.directCalls());
    });
  }

  @Test
  public void loggerHearsGroupsAndTheLibrarysThreads() throws Exception {
    BlockingQueue<String> lines = new LinkedBlockingQueue<>();
    Config config = Ranks.cpu().logger((level, line) -> lines.add(level + " " + line)).build();
    UniqueId id = UniqueId.generate();
    Ranks.each(2, rank -> {
      Communicator group;
      try (Communicator comm =
               Communicator.join(id, rank, 2, rank == 0 ? config : Ranks.cpu().build())) {
        group = comm.group(0, 1).orElseThrow();
      }
      try (group) {
        group.barrier();
        if (rank == 1)
          group.abort("enough");
        // Rank 0 is in no call, so this line comes from a thread that Java did not start.
        for (String line = ""; rank == 0 && !line.matches("ERROR rank 0: .*enough.*");) {
          line = lines.poll(60, TimeUnit.SECONDS);
          assertNotNull(line);
        }
      }
    });
  }
}
