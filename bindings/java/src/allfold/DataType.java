package allfold;

/** The type of an element. */
public enum DataType {
  /** A {@code byte}. */
  INT8(Capi.ALLFOLD_DTYPE_INT8),
  /** A {@code byte}, read as unsigned. */
  UINT8(Capi.ALLFOLD_DTYPE_UINT8),
  /** An {@code int}. */
  INT32(Capi.ALLFOLD_DTYPE_INT32),
  /** An {@code int}, read as unsigned. */
  UINT32(Capi.ALLFOLD_DTYPE_UINT32),
  /** A {@code long}. */
  INT64(Capi.ALLFOLD_DTYPE_INT64),
  /** A {@code long}, read as unsigned. */
  UINT64(Capi.ALLFOLD_DTYPE_UINT64),
  /** IEEE half precision, held in a {@code short}. */
  FLOAT16(Capi.ALLFOLD_DTYPE_FLOAT16),
  /** A {@code float}. */
  FLOAT32(Capi.ALLFOLD_DTYPE_FLOAT32),
  /** A {@code double}. */
  FLOAT64(Capi.ALLFOLD_DTYPE_FLOAT64),
  /** The upper half of a {@code float}, held in a {@code short}. */
  BFLOAT16(Capi.ALLFOLD_DTYPE_BFLOAT16),
  /** FP8 with no infinity, held in a {@code byte}. A result saturates at 448. */
  FLOAT8_E4M3(Capi.ALLFOLD_DTYPE_FLOAT8_E4M3),
  /** The upper half of a {@link #FLOAT16}, in a {@code byte}. A finite result saturates. */
  FLOAT8_E5M2(Capi.ALLFOLD_DTYPE_FLOAT8_E5M2),
  /**
   * A {@code boolean}, or a {@code byte} that is true unless it is 0. The sum and the largest are
   * "or", the product and the smallest are "and", and the average is refused.
   */
  BOOL(Capi.ALLFOLD_DTYPE_BOOL),
  /** A {@code short}. */
  INT16(Capi.ALLFOLD_DTYPE_INT16),
  /** A {@code short}, read as unsigned. */
  UINT16(Capi.ALLFOLD_DTYPE_UINT16);

  final int number;
  private final int size;

  DataType(int number) {
    this.number = number;
    size = (int) Capi.allfold_dtype_get_size(number);
  }

  /** Returns the bytes in one element. */
  public int size() {
    return size;
  }
}
