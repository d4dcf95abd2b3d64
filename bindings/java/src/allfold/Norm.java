package allfold;

import java.util.Objects;

/**
 * The norm of {@link Communicator#allReduceNorm}. It is immutable, only refers to its data, and may
 * be reused.
 */
public final class Norm {
  private static final int WORDS = 6; // Of allfold_norm.

  final Span weight;
  private final float epsilon;
  private final float weightOffset;
  private final int quantization;
  final Span quantizedOutput;
  private final Span scales;

  private Norm(Span weight, float epsilon, float weightOffset, int quantization,
      Span quantizedOutput, Span scales) {
    this.weight = Objects.requireNonNull(weight, "weight");
    this.epsilon = epsilon;
    this.weightOffset = weightOffset;
    this.quantization = quantization;
    this.quantizedOutput = quantizedOutput;
    this.scales = scales;
  }

  /** Returns an RMS norm of rows as long as {@code weight}, which has their type or is float. */
  public static Norm rms(Span weight, float epsilon) {
    return new Norm(weight, epsilon, 0, Capi.ALLFOLD_QUANTIZATION_NONE, null, null);
  }

  /** Returns this norm with {@code offset} added to each weight: 1 for Gemma's. */
  public Norm withWeightOffset(float offset) {
    return new Norm(weight, epsilon, offset, quantization, quantizedOutput, scales);
  }

  /** Returns this norm with a further output: {@link DataType#FLOAT8_E4M3}, over one scale. */
  public Norm withStaticFp8(Span quantizedOutput, Span scale) {
    return with(Capi.ALLFOLD_QUANTIZATION_FP8_STATIC, quantizedOutput, scale);
  }

  /** As {@link #withStaticFp8}, but it writes each row's scale: its largest magnitude over 448. */
  public Norm withFp8PerRow(Span quantizedOutput, Span scales) {
    return with(Capi.ALLFOLD_QUANTIZATION_FP8_PER_ROW, quantizedOutput, scales);
  }

  private Norm with(int quantization, Span quantizedOutput, Span scales) {
    return new Norm(weight, epsilon, weightOffset, quantization,
        Objects.requireNonNull(quantizedOutput, "quantizedOutput"),
        Objects.requireNonNull(scales, "scales"));
  }

  /** Returns the scales if they are written, or else null. */
  Span writtenScales() {
    return quantization == Capi.ALLFOLD_QUANTIZATION_FP8_PER_ROW ? scales : null;
  }

  /** Returns the C struct for a call on {@code rows} rows: little-endian, as laid out in C. */
  long[] pack(Call call, long rows) {
    long codes = 0;
    long factors = 0;
    if (quantizedOutput != null) {
      boolean perRow = writtenScales() != null;
      quantizedOutput.require("quantizedOutput", DataType.FLOAT8_E4M3, rows * weight.count());
      scales.require("scales", DataType.FLOAT32, perRow ? rows : 1);
      codes = call.write("quantizedOutput", quantizedOutput);
      factors = perRow ? call.write("scales", scales) : call.read("scales", scales);
    }
    return new long[] {WORDS * Long.BYTES, call.read("weight", weight),
        pair(weight.type().number, Float.floatToRawIntBits(weightOffset)),
        pair(Float.floatToRawIntBits(epsilon), quantization), codes, factors};
  }

  private static long pair(int first, int second) {
    return Integer.toUnsignedLong(first) | (long) second << Integer.SIZE;
  }
}
