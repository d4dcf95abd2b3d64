package allfold;

/**
 * A reduction operator, applied in rank order. 16-bit floats accumulate in {@code float} and round
 * once.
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
  AVG(Capi.ALLFOLD_OP_AVG);

  final int number;

  Op(int number) {
    this.number = number;
  }
}
