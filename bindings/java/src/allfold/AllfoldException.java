package allfold;

import java.util.OptionalInt;

/** A failure, with a subclass for each kind. The message names the cause and the remedy. */
@SuppressWarnings("serial")
public class AllfoldException extends RuntimeException {
  /** The rank at fault, or -1. */
  private final int rank;

  private AllfoldException(String message, int rank) {
    super(message);
    this.rank = rank;
  }

  /** Returns the rank that caused the failure, if one did. */
  public OptionalInt rank() {
    return rank == Capi.ALLFOLD_RANK_NONE ? OptionalInt.empty() : OptionalInt.of(rank);
  }

  static InvalidArgument invalid(String message) {
    return new InvalidArgument(message, Capi.ALLFOLD_RANK_NONE);
  }

  /** Frees and throws a C error, unless it is NULL. */
  static void check(long error) {
    if (error == 0)
      return;
    try {
      throw of(Capi.allfold_error_get_code(error), Capi.allfold_error_get_message(error),
          Capi.allfold_error_get_rank(error));
    } finally {
      Capi.allfold_error_free(error);
    }
  }

  static AllfoldException of(int code, String message, int rank) {
    return switch (code) {
      case Capi.ALLFOLD_ERROR_CODE_INVALID_ARGUMENT -> new InvalidArgument(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_INVALID_STATE -> new InvalidState(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_UNSUPPORTED -> new Unsupported(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_TIMEOUT -> new Timeout(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_PEER_LOST -> new PeerLost(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_ABORTED -> new Aborted(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_MISMATCH -> new Mismatch(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_NETWORK -> new Network(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_AUTHENTICATION -> new Authentication(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_OUT_OF_MEMORY -> new OutOfMemory(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_SYSTEM -> new SystemCall(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_CUDA -> new Cuda(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_NCCL -> new Nccl(message, rank);
      case Capi.ALLFOLD_ERROR_CODE_INTERNAL -> new Internal(message, rank);
      default -> new AllfoldException(message, rank);
    };
  }

  /** An argument, option or environment variable is wrong. Nothing was changed. */
  public static final class InvalidArgument extends AllfoldException {
    private InvalidArgument(String message, int rank) {
      super(message, rank);
    }
  }

  /** The call does not fit the object's state, such as a collective after a shutdown. */
  public static final class InvalidState extends AllfoldException {
    private InvalidState(String message, int rank) {
      super(message, rank);
    }
  }

  /** This machine or this placement of ranks cannot serve the request. */
  public static final class Unsupported extends AllfoldException {
    private Unsupported(String message, int rank) {
      super(message, rank);
    }
  }

  /** A rank did not arrive within the timeout. */
  public static final class Timeout extends AllfoldException {
    private Timeout(String message, int rank) {
      super(message, rank);
    }
  }

  /** A rank died, lost its connection or left early. */
  public static final class PeerLost extends AllfoldException {
    private PeerLost(String message, int rank) {
      super(message, rank);
    }
  }

  /** A rank aborted the communicator, or was interrupted or closed during a call. */
  public static final class Aborted extends AllfoldException {
    private Aborted(String message, int rank) {
      super(message, rank);
    }
  }

  /** Ranks disagree on a call, a rank number, the world size, a setting or the protocol. */
  public static final class Mismatch extends AllfoldException {
    private Mismatch(String message, int rank) {
      super(message, rank);
    }
  }

  /** An address cannot be resolved or listened on. */
  public static final class Network extends AllfoldException {
    private Network(String message, int rank) {
      super(message, rank);
    }
  }

  /** The token, or the unique ID's secret, is not the one that rank 0 has. */
  public static final class Authentication extends AllfoldException {
    private Authentication(String message, int rank) {
      super(message, rank);
    }
  }

  /** Host or device memory ran out. */
  public static final class OutOfMemory extends AllfoldException {
    private OutOfMemory(String message, int rank) {
      super(message, rank);
    }
  }

  /** An operating system call failed. */
  public static final class SystemCall extends AllfoldException {
    private SystemCall(String message, int rank) {
      super(message, rank);
    }
  }

  /** A CUDA call failed. */
  public static final class Cuda extends AllfoldException {
    private Cuda(String message, int rank) {
      super(message, rank);
    }
  }

  /** An NCCL call failed. */
  public static final class Nccl extends AllfoldException {
    private Nccl(String message, int rank) {
      super(message, rank);
    }
  }

  /** A fault in allfold itself. */
  public static final class Internal extends AllfoldException {
    private Internal(String message, int rank) {
      super(message, rank);
    }
  }
}
