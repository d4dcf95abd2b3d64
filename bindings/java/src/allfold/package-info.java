/**
 * Collectives for tensor-parallel inference, on CPUs and NVIDIA GPUs.
 *
 * <p>Start at {@link allfold.Communicator}. Its collectives work on a {@link allfold.Span} of an
 * array, an NIO buffer or a {@link allfold.DeviceBuffer}.
 *
 * <p>Any thread may make any call. A failure is an {@link allfold.AllfoldException}. Closing is
 * idempotent, and using a closed object throws {@link java.lang.IllegalStateException}. An object
 * that is never closed is released some time after it becomes unreachable.
 */
package allfold;
