"""An exception class for each error code."""

import builtins

from allfold import _allfold as c


class Error(Exception):
    """The base of allfold's exceptions."""

    code: int = c.ALLFOLD_ERROR_CODE_INTERNAL
    """The C API's error code."""
    rank: int | None = None
    """The rank that caused the error, if one did."""


class InvalidArgumentError(Error, ValueError):
    """An argument, option or environment variable is wrong. Nothing was changed."""

    code = c.ALLFOLD_ERROR_CODE_INVALID_ARGUMENT


class InvalidStateError(Error, RuntimeError):
    """The object is closed or shut down, or otherwise not ready for this call."""

    code = c.ALLFOLD_ERROR_CODE_INVALID_STATE


class UnsupportedError(Error):
    """This machine or this placement of ranks cannot serve the request."""

    code = c.ALLFOLD_ERROR_CODE_UNSUPPORTED


class TimeoutError(Error, builtins.TimeoutError):
    """A rank did not arrive within the timeout."""

    code = c.ALLFOLD_ERROR_CODE_TIMEOUT


class PeerLostError(Error):
    """A rank died, lost its connection or left early."""

    code = c.ALLFOLD_ERROR_CODE_PEER_LOST


class AbortedError(Error):
    """A rank aborted the communicator, or was interrupted."""

    code = c.ALLFOLD_ERROR_CODE_ABORTED


class MismatchError(Error):
    """Ranks disagree on a call, a rank number, the world size or a setting."""

    code = c.ALLFOLD_ERROR_CODE_MISMATCH


class NetworkError(Error):
    """An address cannot be resolved or listened on."""

    code = c.ALLFOLD_ERROR_CODE_NETWORK


class AuthenticationError(Error):
    """The token, or the unique ID's secret, is not rank 0's."""

    code = c.ALLFOLD_ERROR_CODE_AUTHENTICATION


class OutOfMemoryError(Error):
    """Host or device memory ran out."""

    code = c.ALLFOLD_ERROR_CODE_OUT_OF_MEMORY


class SystemCallError(Error):
    """An operating system call failed."""

    code = c.ALLFOLD_ERROR_CODE_SYSTEM


class CudaError(Error):
    """A CUDA call failed."""

    code = c.ALLFOLD_ERROR_CODE_CUDA


class NcclError(Error):
    """An NCCL call failed."""

    code = c.ALLFOLD_ERROR_CODE_NCCL


class InternalError(Error):
    """A fault in allfold itself."""

    code = c.ALLFOLD_ERROR_CODE_INTERNAL


_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def make_error(code: int, message: str, rank: int) -> Error:
    error = _CLASSES.get(code, Error)(message)
    error.code = code
    error.rank = None if rank == c.ALLFOLD_RANK_NONE else rank
    return error
