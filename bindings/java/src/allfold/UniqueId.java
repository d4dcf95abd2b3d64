package allfold;

import java.security.MessageDigest;
import java.util.Arrays;
import java.util.HexFormat;

/** Lets ranks find and trust each other. It is an immutable value, and it holds a secret. */
public final class UniqueId {
  /** The size in bytes. */
  public static final int SIZE = Capi.ALLFOLD_UNIQUE_ID_SIZE;

  private final byte[] bytes;

  private UniqueId(byte[] bytes) {
    if (bytes.length != SIZE)
      throw AllfoldException.invalid("a unique ID has " + SIZE + " bytes, not " + bytes.length);
    this.bytes = bytes;
  }

  /** Makes an ID for ranks on one machine. Its maker need not be a rank. */
  public static UniqueId generate() {
    return generate(null);
  }

  /** Makes an ID whose rank 0 will listen at "host:port", or at a free port of a local "host". */
  public static UniqueId generate(String address) {
    byte[] bytes = new byte[SIZE];
    Capi.allfold_unique_id_generate(address, bytes);
    return new UniqueId(bytes);
  }

  /** The inverse of {@link #toBytes}. */
  public static UniqueId fromBytes(byte[] bytes) {
    return new UniqueId(bytes.clone());
  }

  /** The inverse of {@link #toHex}. */
  public static UniqueId fromHex(String text) {
    if (text.length() != 2 * SIZE || !text.chars().allMatch(HexFormat::isHexDigit)) {
      throw AllfoldException.invalid("a unique ID is " + 2 * SIZE + " hexadecimal digits");
    }
    return new UniqueId(HexFormat.of().parseHex(text));
  }

  /** Returns a copy of the bytes. */
  public byte[] toBytes() {
    return bytes.clone();
  }

  /** Returns the text form that every language reads. {@code toString} does not reveal it. */
  public String toHex() {
    return HexFormat.of().formatHex(bytes);
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof UniqueId id && MessageDigest.isEqual(bytes, id.bytes);
  }

  @Override
  public int hashCode() {
    return Arrays.hashCode(bytes);
  }
}
