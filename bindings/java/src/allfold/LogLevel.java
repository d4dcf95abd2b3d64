package allfold;

import java.util.Arrays;

/** The weight of a log line. */
public enum LogLevel {
  /** The failure of a communicator. */
  ERROR(Capi.ALLFOLD_LOG_LEVEL_ERROR),
  /** Why the native route cannot serve. */
  WARN(Capi.ALLFOLD_LOG_LEVEL_WARN),
  /** Start-up, shutdowns and restarts. */
  INFO(Capi.ALLFOLD_LOG_LEVEL_INFO),
  /** Every call and its route. */
  DEBUG(Capi.ALLFOLD_LOG_LEVEL_DEBUG);

  final int number;

  LogLevel(int number) {
    this.number = number;
  }

  static LogLevel of(long number) {
    return Arrays.stream(values()).filter(value -> value.number == number).findAny().orElseThrow();
  }
}
