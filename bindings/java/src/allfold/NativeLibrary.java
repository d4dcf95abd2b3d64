package allfold;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;

/** Loads the native library that the jar carries. */
final class NativeLibrary {
  private NativeLibrary() {}

  static void load() {
    String platform =
        (System.getProperty("os.name").equals("Linux") ? "linux" : System.getProperty("os.name"))
        + "-" + System.getProperty("os.arch").replace("amd64", "x86_64");
    Path folder =
        Path.of(System.getProperty("allfold.tmpdir", System.getProperty("java.io.tmpdir")));
    try (InputStream library =
             NativeLibrary.class.getResourceAsStream("native/" + platform + "/liballfold_jni.so")) {
      if (library == null) {
        throw new UnsatisfiedLinkError("this allfold jar has no native library for " + platform);
      }
      loadThrough(folder.toAbsolutePath(), library);
    } catch (IOException cause) {
      throw failure("unpack its native library into", folder, cause);
    }
  }

  private static void loadThrough(Path folder, InputStream library) throws IOException {
    // Only this user can write the file, and its mapping outlives its name.
    Path file = Files.createTempFile(folder, "liballfold_jni", ".so");
    try {
      try (OutputStream output = Files.newOutputStream(file)) {
        library.transferTo(output);
      }
      System.load(file.toString());
    } catch (UnsatisfiedLinkError cause) {
      throw failure("load its native library from", folder, cause);
    } finally {
      Files.deleteIfExists(file);
    }
  }

  private static UnsatisfiedLinkError failure(String doing, Path folder, Throwable cause) {
    var error = new UnsatisfiedLinkError("allfold cannot " + doing + " " + folder + ": " + cause
        + (". If that folder is full, read-only or mounted noexec, set -Dallfold.tmpdir to "
            + "another"));
    error.initCause(cause);
    return error;
  }
}
