package allfold;

import java.nio.charset.StandardCharsets;

/** Converts between Java's strings and C's. */
final class Text {
  private Text() {}

  static byte[] encode(String text) {
    if (text == null)
      return null;
    if (text.indexOf('\0') >= 0)
      throw AllfoldException.invalid("text must not contain a NUL character");
    return (text + '\0').getBytes(StandardCharsets.UTF_8);
  }

  static String decode(byte[] bytes) {
    return new String(bytes, StandardCharsets.UTF_8);
  }
}
