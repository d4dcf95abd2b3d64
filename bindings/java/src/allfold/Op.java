package allfold;

/**
 * A reduction operator, applied in rank order. Floats of 8 and 16 bits accumulate in {@code float}
 * and round once.
 */
public enum Op {
  /** The sum. Integers wrap. */
  SUM(Capi.ALLFOLD_OP_SUM),
  /** The product. Integers wrap. */
  PROD(Capi.ALLFOLD_OP_PROD),
  /** The largest. It propagates NaN, and orders -0 below +0. */
  MAX(Capi.ALLFOLD_OP_MAX),
  /** The smallest. It propagates NaN, and orders -0 below +0. */
  MIN(Capi.ALLFOLD_OP_MIN),
  /** The sum over the world size. Integers round toward zero. */
  AVG(Capi.ALLFOLD_OP_AVG),
  /** Bitwise and. It refuses float types. */
  BAND(Capi.ALLFOLD_OP_BAND),
  /** Bitwise or. It refuses float types. */
  BOR(Capi.ALLFOLD_OP_BOR),
  /** Bitwise exclusive or. It refuses float types. */
  BXOR(Capi.ALLFOLD_OP_BXOR);

  final int number;

  Op(int number) {
    this.number = number;
  }
}
