package allfold;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;
import static org.junit.Assert.fail;

import java.lang.ref.WeakReference;
import java.nio.ByteBuffer;
import java.nio.IntBuffer;
import java.nio.ShortBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.Test;
import org.junit.function.ThrowingRunnable;

/** Wrong arguments, closing, interrupts and the garbage collector. */
public class SafetyTest {
  private static final Class<AllfoldException.Aborted> ABORTED = AllfoldException.Aborted.class;

  private static void refused(String cause, ThrowingRunnable call) {
    String message = assertThrows(AllfoldException.InvalidArgument.class, call).getMessage();
    assertTrue(message, message.contains(cause));
  }

  private static Span floats(int count) {
    return Span.of(new float[count]);
  }

  /** Runs {@code action} on another thread, once this one is in the named C function. */
  private static Future<?> whenInside(String function, Runnable action) {
    Thread caller = Thread.currentThread();
    return Ranks.start(() -> {
      while (Arrays.stream(caller.getStackTrace())
              .noneMatch(
                  frame -> frame.isNativeMethod() && frame.getMethodName().equals(function))) {
        Thread.sleep(5);
      }
      action.run();
      return null;
    });
  }

  /** Runs {@code body} on a rank whose peer makes no call. */
  private static void withIdlePeer(Ranks.Body<Communicator> body) throws Exception {
    CyclicBarrier both = new CyclicBarrier(2);
    Ranks.run(2, comm -> {
      both.await();
      try {
        if (comm.rank() == 0)
          body.run(comm);
      } finally {
        both.await();
      }
    });
  }

  @Test
  public void wrongLengthsAndTypes() throws Exception {
    Ranks.run(2, comm -> {
      Span four = floats(4);
      refused("must be FLOAT32[4]", () -> comm.allReduce(four, floats(3), Op.SUM));
      refused("is INT32[4]", () -> comm.allReduce(four, Span.of(new int[4]), Op.SUM));
      refused("must be FLOAT32[8]", () -> comm.allGather(four, floats(4)));
      refused("must be FLOAT32[2]", () -> comm.reduceScatter(four, floats(4), Op.SUM));
      refused("must be FLOAT32[4]", () -> comm.reduce(four, floats(3), Op.SUM, comm.rank()));
      refused("must be FLOAT32[8]", () -> comm.gather(four, floats(4), comm.rank()));
      refused("must be FLOAT32[2]", () -> comm.scatter(four, floats(4), comm.rank()));
      refused("must be FLOAT32[4]", () -> comm.alltoall(four, floats(2)));
      refused("world size", () -> comm.alltoall(floats(3), floats(3)));
      refused("root 2 is out of range", () -> comm.gather(four, null, 2));
      refused("does not take the dtype float32", () -> comm.allReduce(four, four, Op.BXOR));
      refused("world size", () -> comm.reduceScatter(floats(3), floats(1), Op.SUM));
      refused("columns", () -> comm.alltoallTranspose(four, floats(4), 3));
      refused("columns", () -> comm.alltoallTranspose(four, floats(4), -2));
      refused("output", () -> comm.alltoallTranspose(four, floats(2), 2));
      refused("output", () -> comm.broadcast(four, floats(5), comm.rank(), CudaStream.DEFAULT));
      refused("root", () -> comm.broadcast(four, 2));
      refused("weight", () -> comm.allReduceRmsNorm(four, four, floats(3), 0, four, floats(4)));
      refused(
          "residual", () -> comm.allReduceRmsNorm(four, floats(2), floats(2), 0, four, floats(4)));
      refused("overlap", () -> comm.allReduceRmsNorm(four, four, floats(2), 0, four, four));
      refused("array", () -> comm.registerBuffer(four));
      assertThrows(NullPointerException.class, () -> comm.allReduce(four, four, null));
      assertThrows(NullPointerException.class, () -> comm.group((int[]) null));
      comm.barrier();
    });
  }

  @Test
  public void wrongMemory() {
    ByteBuffer bytes = ByteBuffer.allocateDirect(16);
    refused("byte order", () -> Span.of(bytes, DataType.FLOAT32));
    refused("byte order", () -> Span.of(bytes.asFloatBuffer()));
    refused("whole number", () -> Span.of(new byte[3]).as(DataType.INT32));
    refused("no accessible array", () -> Span.of(IntBuffer.allocate(1).asReadOnlyBuffer()));
    refused("needs a type", () -> Span.of(ShortBuffer.allocate(1)));
    refused("count", () -> Span.ofAddress(8, -1, DataType.INT8));
    refused("negative", () -> DeviceBuffer.allocate(Device.CPU, -1));
    assertThrows(IndexOutOfBoundsException.class, () -> floats(4).slice(2, 3));
    assertThrows(
        AllfoldException.OutOfMemory.class, () -> DeviceBuffer.allocate(Device.CPU, 1L << 60));
    try (Communicator comm = Ranks.alone();
        DeviceBuffer buffer = DeviceBuffer.allocate(Device.CPU, 8)) {
      refused("read-only", () -> comm.allReduce(Span.of(bytes.asReadOnlyBuffer())));
      refused("do not fit", () -> buffer.write(floats(3)));
      refused("do not fit", () -> buffer.read(-4, floats(1), CudaStream.DEFAULT));
      refused("do not fit", () -> buffer.read(1L << 32, floats(1), CudaStream.DEFAULT));
    }
  }

  @Test
  public void wrongSettings() {
    refused("timeout", () -> Config.builder().option("timeout", "soon").build());
    refused("NUL", () -> Config.builder().option("token", "a\0b").build());
    refused("128 bytes", () -> UniqueId.fromBytes(new byte[5]));
    refused("hexadecimal", () -> UniqueId.fromHex("z".repeat(256)));
    refused("port", () -> Communicator.join("127.0.0.1", 65537, 0, 1, Config.DEFAULT));
    assertThrows(AllfoldException.class, () -> CudaStream.create(Device.cuda(999)));
  }

  @Test
  public void useAfterCloseThrows() {
    Communicator comm = Ranks.alone();
    DeviceBuffer buffer = DeviceBuffer.allocate(Device.CPU, 8);
    Span span = buffer.span(DataType.INT32);
    buffer.close();
    buffer.close();
    assertThrows(IllegalStateException.class, () -> comm.allReduce(span));
    assertThrows(IllegalStateException.class, () -> buffer.read(floats(1)));
    comm.close();
    comm.close();
    for (ThrowingRunnable call : List.<ThrowingRunnable>of(
             comm::barrier, comm::rank, comm::check, comm::restart, comm::survivors)) {
      assertThrows(IllegalStateException.class, call);
    }
  }

  @Test
  public void handleIsFreedOnceByItsLastUser() {
    AtomicInteger freed = new AtomicInteger();
    Handle handle = new Handle(
        "thing", 1, pointer -> freed.incrementAndGet(), pointer -> fail("nothing was blocked"));
    handle.run(Handle.BRIEF, pointer -> {
      handle.close();
      assertEquals(0, freed.get());
    });
    handle.close();
    assertEquals(1, freed.get());
  }

  @Test
  public void closeReleasesABlockedCall() throws Exception {
    withIdlePeer(comm -> {
      DeviceBuffer buffer = DeviceBuffer.allocate(Device.CPU, 64 << 20);
      Future<?> closer = whenInside("allfold_comm_all_reduce", () -> {
        buffer.close();
        comm.close();
      });
      assertThrows(ABORTED, () -> comm.allReduce(buffer.span(DataType.FLOAT32)));
      closer.get();
    });
  }

  @Test
  public void closeRacesWithCalls() throws Exception {
    for (int round = 0; round < 20; ++round) {
      Communicator comm = Ranks.alone();
      CountDownLatch calls = new CountDownLatch(10 * round);
      Ranks.each(3, thread -> {
        if (thread == 0) {
          calls.await();
          comm.close();
          return;
        }
        RuntimeException end = assertThrows(RuntimeException.class, () -> {
          for (;; calls.countDown()) comm.allReduce(floats(64));
        });
        assertTrue(end.toString(), end instanceof IllegalStateException || ABORTED.isInstance(end));
      });
    }
  }

  @Test
  public void interruptReleasesACallThatLetsTheCollectorRun() throws Exception {
    withIdlePeer(comm -> {
      Thread caller = Thread.currentThread();
      whenInside("allfold_comm_all_reduce", () -> {
        var garbage = new WeakReference<>(new Object());
        while (garbage.get() != null) System.gc();
        caller.interrupt();
      });
      assertThrows(ABORTED, () -> comm.allReduce(floats(64)));
      assertTrue(Thread.interrupted());
    });
  }

  @Test
  public void interruptOrCloseReleasesACallBehindAnother() throws Exception {
    for (boolean closing : new boolean[] {false, true}) {
      withIdlePeer(comm -> {
        CompletableFuture<Future<?>> inside = new CompletableFuture<>();
        Future<?> first = Ranks.start(() -> {
          inside.complete(whenInside("allfold_comm_barrier", () -> {}));
          return assertThrows(ABORTED, comm::barrier);
        });
        inside.get().get();
        Thread.sleep(100); // It then holds the communicator, unless the machine is very busy.
        whenInside(
            "allfold_comm_all_reduce", closing ? comm::close : Thread.currentThread()::interrupt);
        assertThrows(ABORTED, () -> comm.allReduce(floats(64)));
        assertEquals(!closing, Thread.interrupted());
        first.get();
      });
    }
  }

  @Test
  public void closeReleasesACallInsideAGroup() throws Exception {
    CyclicBarrier both = new CyclicBarrier(2);
    Ranks.run(2, comm -> {
      try (Communicator group = comm.group(0, 1).orElseThrow()) {
        if (comm.rank() == 0) {
          Future<?> call = Ranks.start(() -> assertThrows(ABORTED, comm::shutdownGroups));
          both.await();
          comm.close();
          call.get();
        } else {
          // This group refuses to shut down, which leaves rank 0 waiting inside its own.
          assertThrows(AllfoldException.InvalidState.class, () -> group.captureScope(() -> {
            comm.shutdownGroups();
            return null;
          }));
          both.await();
        }
        both.await();
      }
    });
  }

  @Test
  public void anyReasonAborts() throws Exception {
    String[][] cases = {{null, "rank 0 aborted"}, {"nul\0tail", "nul tail"},
        {"half \uD83D tail", "tail"}, {"%s%n{0}", "%s%n{0}"}, {"€".repeat(1 << 20), "€€"}};
    for (String[] each : cases) {
      Ranks.run(2, comm -> {
        if (comm.rank() == 0) {
          comm.barrier();
          comm.abort(each[0]);
          comm.close();
          comm.abort(each[0]);
          return;
        }
        String message = assertThrows(ABORTED, () -> {
          comm.barrier();
          comm.barrier();
        }).getMessage();
        assertTrue(message, message.contains(each[1]));
      });
    }
  }

  @Test
  public void interruptReleasesAJoin() {
    whenInside("allfold_comm_new", Thread.currentThread()::interrupt);
    assertThrows(ABORTED, () -> Communicator.join(UniqueId.generate(), 0, 2, Ranks.cpu().build()));
    assertTrue(Thread.interrupted());
  }

  @Test
  public void collectorFreesACommunicatorButNotASpansMemory() throws Exception {
    UniqueId id = UniqueId.generate();
    Config config = Ranks.cpu().build();
    Span kept = DeviceBuffer.allocate(Device.CPU, 64 << 20).span(DataType.INT32).slice(0, 1);
    Future<Integer> forgetful = Ranks.start(() -> Communicator.join(id, 1, 2, config).rank());
    try (Communicator comm = Communicator.join(id, 0, 2, config)) {
      forgetful.get();
      Future<?> call =
          Ranks.start(() -> assertThrows(AllfoldException.PeerLost.class, comm::barrier));
      for (; !call.isDone(); Thread.sleep(20)) System.gc();
      call.get();
    }
    try (Communicator comm = Ranks.alone()) {
      int[] result = {0};
      comm.allGather(Span.of(new int[] {42}), kept);
      comm.allGather(kept, Span.of(result));
      assertEquals(42, result[0]);
    }
  }
}
