package allfold;

import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.io.IOException;
import java.lang.reflect.Modifier;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.regex.Pattern;
import java.util.zip.ZipEntry;
import java.util.zip.ZipFile;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;

/** The jar against the header, and how it loads. */
public class JarTest {
  private static final String JAR = "bindings/java/allfold.jar";

  @Rule public final TemporaryFolder folder = new TemporaryFolder();

  private static List<String> inHeader(String pattern) throws IOException {
    String header = Files.readString(Path.of("capi/allfold.h"));
    List<String> found =
        Pattern.compile(pattern).matcher(header).results().map(match -> match.group(1)).toList();
    assertFalse(pattern, found.isEmpty());
    return found;
  }

  /** Each entry's bytes, as text. */
  private static Map<String, String> entries(String jar) throws IOException {
    Map<String, String> entries = new HashMap<>();
    try (ZipFile zip = new ZipFile(jar)) {
      for (ZipEntry entry : Collections.list(zip.entries())) {
        entries.put(entry.getName(),
            new String(zip.getInputStream(entry).readAllBytes(), StandardCharsets.ISO_8859_1));
      }
    }
    return entries;
  }

  /** Loads the binding afresh, with one system property changed. */
  private static Object versionWith(String property, String value) throws Throwable {
    Properties saved = (Properties) System.getProperties().clone();
    System.setProperty(property, value);
    try (var loader = new URLClassLoader(new URL[] {Path.of(JAR).toUri().toURL()}, null)) {
      return loader.loadClass("allfold.Allfold").getMethod("version").invoke(null);
    } catch (ReflectiveOperationException thrown) {
      throw thrown.getCause();
    } finally {
      System.setProperties(saved);
    }
  }

  @Test
  public void handWrittenClassesCallEveryFunction() throws IOException {
    Map<String, String> classes = entries(JAR);
    classes.keySet().removeIf(name -> !name.endsWith(".class") || name.startsWith("allfold/Capi"));
    String code = String.join("", classes.values());
    List<String> missing = new ArrayList<>(inHeader("\\b(allfold_\\w+)\\("));
    // A class file holds the name of each method that it calls, after the name's length.
    missing.removeIf(name -> code.contains("\0" + (char) name.length() + name));
    // typemaps.i says why these are left out.
    missing.removeAll(List.of("allfold_dtype_opaque", "allfold_dtype_with_shape"));
    assertEquals(List.of(), missing);
  }

  @Test
  public void enumsAndExceptionsMatchTheHeader() throws Exception {
    Map<String, Object[]> enums = Map.of("DTYPE", DataType.values(), "OP", Op.values(),
        "COLLECTIVE", Collective.values(), "BACKEND", Backend.values(), "ALGORITHM",
        Algorithm.values(), "LOG_LEVEL", LogLevel.values());
    for (String prefix : enums.keySet()) {
      assertEquals(inHeader("ALLFOLD_" + prefix + "_(\\w+) =").toString(),
          Arrays.toString(enums.get(prefix)));
    }
    List<String> codes = inHeader("ALLFOLD_ERROR_CODE_(\\w+) =");
    for (int code = 1; code < codes.size(); ++code) {
      String name = AllfoldException.of(code, "", 0).getClass().getSimpleName();
      assertTrue(name, name.toUpperCase(Locale.ROOT).startsWith(codes.get(code).replace("_", "")));
    }
  }

  @Test
  public void generatedClassesAreNotPublic() {
    for (Class<?> type : List.of(Capi.class, CapiJNI.class, CapiConstants.class)) {
      assertFalse(type.getName(), Modifier.isPublic(type.getModifiers()));
    }
  }

  @Test
  public void holdsNoBuildPath() throws IOException {
    Pattern path = Pattern.compile("/execroot/|/sandbox/|/_bazel_|_solib_|/\\.cache/allfold");
    entries(JAR).forEach((name, bytes) -> assertFalse(name, path.matcher(bytes).find()));
  }

  @Test
  public void pomAndSourcesMatch() throws IOException {
    String pom = Files.readString(Path.of("bindings/java/allfold.pom"));
    assertTrue(pom, pom.contains("<version>" + Allfold.version() + "</version>"));
    Set<String> sources = entries("bindings/java/allfold-sources.jar").keySet();
    for (String name : entries(JAR).keySet()) {
      if (name.endsWith(".class"))
        assertTrue(name, sources.contains(name.replaceAll("[$.].*", ".java")));
    }
  }

  @Test
  public void loadingLeavesNoFile() throws Throwable {
    assertEquals(Allfold.version(), versionWith("allfold.tmpdir", folder.getRoot().toString()));
    assertArrayEquals(new String[0], folder.getRoot().list());
  }

  @Test
  public void aFailedLoadSaysWhy() {
    String absent = folder.getRoot() + "/absent";
    String message =
        assertThrows(UnsatisfiedLinkError.class, () -> versionWith("allfold.tmpdir", absent))
            .getMessage();
    assertTrue(message, message.contains(absent) && message.contains("-Dallfold.tmpdir"));
    message =
        assertThrows(UnsatisfiedLinkError.class, () -> versionWith("os.arch", "vax")).getMessage();
    assertTrue(message, message.contains("no native library for linux-vax"));
  }
}
