package allfold;

import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.TimeUnit;
import java.util.function.BiConsumer;
import java.util.function.LongConsumer;

/**
 * Immutable settings for a new communicator. An option that is not set comes from the environment
 * variable {@code ALLFOLD_<NAME>}, or else from its default; a group takes it from its parent.
 */
public final class Config {
  /** Sets nothing. */
  public static final Config DEFAULT = new Config(builder());

  final BiConsumer<LogLevel, String> logger;
  private final Device device;
  private final Map<String, String> options;

  private Config(Builder builder) {
    logger = builder.logger;
    device = builder.device;
    options = new LinkedHashMap<>(builder.options);
  }

  /** Returns a builder with nothing set. */
  public static Builder builder() {
    return new Builder();
  }

  /** Lends {@code use} the C form, which logs to the hook of this number unless that is 0. */
  void withNative(long hook, LongConsumer use) {
    long config = Handle.output(Capi::allfold_config_new);
    try {
      options.forEach((name, value) -> Capi.allfold_config_set_option(config, name, value));
      if (device != null)
        Capi.allfold_config_set_device(config, device.ordinal());
      if (hook != 0)
        Capi.allfold_config_set_log_callback(config, Capi.log_callback(), hook);
      Capi.allfold_config_set_interrupt_callback(config, Capi.interrupt_callback(), 0);
      use.accept(config);
    } finally {
      Capi.allfold_config_free(config);
    }
  }

  /** Collects settings. Not for use by several threads at once. */
  public static final class Builder {
    private final Map<String, String> options = new LinkedHashMap<>();
    private BiConsumer<LogLevel, String> logger;
    private Device device;

    private Builder() {}

    /** Sets the device, in place of {@link Device#AUTO}. */
    public Builder device(Device device) {
      this.device = Objects.requireNonNull(device, "device");
      return this;
    }

    /** Sets the longest wait for another rank, at each step. */
    public Builder timeout(Duration timeout) {
      return option("timeout", TimeUnit.NANOSECONDS.convert(timeout) + "ns");
    }

    /** Keeps NCCL from reducing, so that every route gives the same bits. */
    public Builder deterministic(boolean deterministic) {
      return option("deterministic", Boolean.toString(deterministic));
    }

    /** Sets any option from text, such as "workspace_size" to "64MiB". */
    public Builder option(String name, String value) {
      options.put(Objects.requireNonNull(name, "name"), Objects.requireNonNull(value, "value"));
      return this;
    }

    /**
     * Sends log lines to {@code hook} in place of standard error, up to the level of the option
     * "log", by default "info". The hook may run on any thread and must not call allfold. What it
     * throws goes to that thread's handler of uncaught exceptions.
     */
    public Builder logger(BiConsumer<LogLevel, String> hook) {
      logger = Objects.requireNonNull(hook, "hook");
      return this;
    }

    /**
     * Returns the settings.
     *
     * @throws AllfoldException.InvalidArgument if a name or a value is wrong
     */
    public Config build() {
      Config config = new Config(this);
      config.withNative(0, unused -> {});
      return config;
    }
  }
}
