package allfold;

/**
 * Where memory lives and a communicator works.
 *
 * @param ordinal a CUDA device's number from 0, or that of {@link #CPU} or {@link #AUTO}
 */
public record Device(int ordinal) {
  /** The CPU. */
  public static final Device CPU = new Device(Capi.ALLFOLD_DEVICE_CPU);

  /** Lets a new communicator choose: a GPU if there is one, else the CPU. */
  public static final Device AUTO = new Device(Capi.ALLFOLD_DEVICE_AUTO);

  /** Returns the CUDA device with this number. */
  public static Device cuda(int ordinal) {
    if (ordinal < 0)
      throw AllfoldException.invalid("CUDA devices are numbered from 0, not " + ordinal);
    return new Device(ordinal);
  }

  /** Returns the number of CUDA devices that this process can use: 0 where there is no driver. */
  public static int count() {
    return Capi.allfold_device_count();
  }

  /** Returns whether this is a GPU. */
  public boolean isCuda() {
    return ordinal >= 0;
  }

  @Override
  public String toString() {
    return ordinal == CPU.ordinal ? "cpu" : ordinal == AUTO.ordinal ? "auto" : "cuda:" + ordinal;
  }
}
