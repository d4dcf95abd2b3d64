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
  BFLOAT16(Capi.ALLFOLD_DTYPE_BFLOAT16);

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
