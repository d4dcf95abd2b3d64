package allfold;

/** Facts about the library and this machine. */
public final class Allfold {
  private Allfold() {}

  /** Returns the native library's version, such as "1.0.0". */
  public static String version() {
    long version = Capi.allfold_version();
    return version / 10000 + "." + version / 100 % 100 + "." + version % 100;
  }

  /** Describes the driver, the GPUs, peer access, NCCL and shared memory, for people to read. */
  public static String report() {
    long report = Handle.output(Capi::allfold_report_new);
    try {
      return Capi.allfold_report_get_text(report);
    } finally {
      Capi.allfold_report_free(report);
    }
  }
}
