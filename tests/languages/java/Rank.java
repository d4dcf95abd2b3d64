import allfold.Communicator;
import allfold.Config;
import allfold.CudaStream;
import allfold.DataType;
import allfold.Device;
import allfold.DeviceBuffer;
import allfold.Span;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;

/** Rank cpu|cuda FOLDER: sums the float32 of FOLDER/input-RANK.bin into FOLDER/output-RANK.bin. */
final class Rank {
  private Rank() {}

  public static void main(String[] args) throws IOException {
    if (args.length != 2 || !args[0].matches("cpu|cuda")) {
      throw new IllegalArgumentException("usage: Rank cpu|cuda FOLDER");
    }
    Device wanted = args[0].equals("cpu") ? Device.CPU : Device.AUTO;
    try (Communicator comm = Communicator.fromEnv(Config.builder().device(wanted).build())) {
      Device device = comm.device();
      if (device.isCuda() != args[0].equals("cuda"))
        throw new IllegalStateException("Java rank: there is no GPU");
      byte[] bytes = Files.readAllBytes(Path.of(args[1], "input-" + comm.rank() + ".bin"));
      try (DeviceBuffer buffer = DeviceBuffer.allocate(device, bytes.length)) {
        buffer.write(Span.of(bytes));
        comm.allReduce(buffer.span(DataType.FLOAT32));
        comm.await(CudaStream.DEFAULT);
        buffer.read(Span.of(bytes));
      }
      Files.write(Path.of(args[1], "output-" + comm.rank() + ".bin"), bytes);
    }
  }
}
