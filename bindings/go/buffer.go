package allfold

import (
	"context"
	"math"
	"runtime"
	"unsafe"

	"allfold/internal/capi"
)

// memory is one allocation, which the views of a buffer share.
type memory struct {
	handle handle
	device int32
	start  uintptr
}

// noMemory stands behind nil and zero buffers. It is closed.
var noMemory memory

// Buffer is an array on the CPU or a GPU, outside Go's heap.
type Buffer[T Scalar] struct {
	memory *memory
	offset int64 // In bytes.
	length int
}

func bytesOf[T Scalar](length int) int64 {
	var element T
	return int64(length) * int64(unsafe.Sizeof(element))
}

func newBuffer[T Scalar](device Device, length int) (*Buffer[T], error) {
	ordinal, err := device.ordinal()
	if err != nil {
		return nil, err
	}
	if length < 0 || int64(length) > math.MaxInt64/capi.Allfold_dtype_get_size(dtypeOf[T]()) {
		return nil, invalid("a buffer cannot have %d elements", length)
	}
	return &Buffer[T]{memory: &memory{device: ordinal}, length: length}, nil
}

// NewBuffer allocates length elements, not initialised, on [CPU] or a GPU.
func NewBuffer[T Scalar](device Device, length int) (*Buffer[T], error) {
	b, err := newBuffer[T](device, length)
	if err != nil {
		return nil, err
	}
	var pointer uintptr
	if err := take(capi.Allfold_buffer_new(b.memory.device, bytesOf[T](length), &pointer)); err != nil {
		return nil, err
	}
	return b.own(pointer), nil
}

// NewSymmetricBuffer allocates length elements, not initialised, which the other ranks of comm map.
// Large calls skip a staging copy where every rank's buffers are such. It may outlive comm, and each
// rank closes its own when it likes. Collective.
func NewSymmetricBuffer[T Scalar](ctx context.Context, comm *Comm, length int) (*Buffer[T], error) {
	if comm == nil {
		return nil, closed("the communicator")
	}
	b, err := newBuffer[T](comm.Device(), length)
	if err != nil {
		return nil, err
	}
	var pointer uintptr
	if err := comm.block(ctx, func(comm uintptr) uintptr {
		return capi.Allfold_buffer_new_symmetric(comm, bytesOf[T](length), &pointer)
	}); err != nil {
		return nil, err
	}
	return b.own(pointer), nil
}

func (b *Buffer[T]) own(pointer uintptr) *Buffer[T] {
	b.memory.start = capi.Allfold_buffer_get_data(pointer)
	b.length = int(capi.Allfold_buffer_get_size(pointer) / bytesOf[T](1))
	b.memory.handle.open(pointer, capi.Allfold_buffer_free)
	return b
}

// UnsafeBuffer wraps memory that another library allocated, for use in collectives. The caller
// vouches for the address and the length, and keeps the memory allocated while it is in use. It
// must not be Go memory. Close does not free it, and Read and Write refuse it.
func UnsafeBuffer[T Scalar](device Device, address uintptr, length int) (*Buffer[T], error) {
	b, err := newBuffer[T](device, length)
	if err != nil {
		return nil, err
	}
	b.memory.start = address
	b.memory.handle.open(0, nil)
	return b, nil
}

func (b *Buffer[T]) operand() operand {
	if b == nil || b.memory == nil {
		return operand{memory: &noMemory}
	}
	return operand{address: b.memory.start + uintptr(b.offset), length: b.length, memory: b.memory}
}

// Len returns the number of elements.
func (b *Buffer[T]) Len() int { return b.operand().length }

// Address returns the first element's address on its device, for other libraries. It is valid until
// the buffer is closed.
func (b *Buffer[T]) Address() uintptr { return b.operand().address }

// UnsafeElements returns the elements of a buffer on the CPU in place, and nil for any other or a
// closed one. The slice must not be used once the buffer is closed.
func (b *Buffer[T]) UnsafeElements() []T {
	view := b.operand()
	if !view.memory.handle.isOpen() || view.memory.device != cpuOrdinal {
		return nil
	}
	return unsafe.Slice(*(**T)(unsafe.Pointer(&view.address)), view.length)
}

// Slice returns a view of the elements from low up to high. Closing a view closes the buffer and
// all its views.
func (b *Buffer[T]) Slice(low, high int) (*Buffer[T], error) {
	if !b.operand().memory.handle.isOpen() {
		return nil, closed("the buffer")
	}
	if low < 0 || high < low || high > b.length {
		return nil, invalid("[%d:%d] is out of range for a buffer of %d elements", low, high, b.length)
	}
	return &Buffer[T]{b.memory, b.offset + bytesOf[T](low), high - low}, nil
}

// Write copies source, which must be as long as the buffer, into it. It waits for the work on the
// stream, as [Stream.Wait] does, and for the copy.
func (b *Buffer[T]) Write(ctx context.Context, stream *Stream, source []T) error {
	return b.copy(ctx, stream, source, func(buffer, host, stream uintptr) uintptr {
		return capi.Allfold_buffer_write(buffer, b.offset, host, bytesOf[T](b.length), stream)
	})
}

// Read copies the buffer to destination, which must be as long. It waits for the work on the stream,
// as [Stream.Wait] does, and for the copy. Only [Comm.Wait] says whether that work succeeded.
func (b *Buffer[T]) Read(ctx context.Context, stream *Stream, destination []T) error {
	return b.copy(ctx, stream, destination, func(buffer, host, stream uintptr) uintptr {
		return capi.Allfold_buffer_read(buffer, b.offset, bytesOf[T](b.length), stream, host)
	})
}

func (b *Buffer[T]) copy(
	ctx context.Context, stream *Stream, slice []T, call func(buffer, host, stream uintptr) uintptr,
) error {
	owner := b.operand().memory
	if !owner.handle.acquire() {
		return closed("the buffer")
	}
	defer owner.handle.release()
	if owner.handle.pointer == 0 {
		return invalid("the buffer is another library's; copy it with that library")
	}
	if len(slice) != b.length {
		return invalid("the slice has %d elements and the buffer %d; use Buffer.Slice for a part",
			len(slice), b.length)
	}
	stream, err := stream.acquire()
	if err != nil {
		return err
	}
	defer stream.handle.release()
	host := sliceOperand(slice)
	defer runtime.KeepAlive(host.goMemory)
	return stream.block(ctx, owner.device, func() uintptr {
		return call(owner.handle.pointer, host.address, stream.value)
	})
}

// Close frees the memory, as soon as no call or registration is using it. On a GPU that waits for
// all work on the device. Close is idempotent, accepts nil, and returns nil.
func (b *Buffer[T]) Close() error {
	b.operand().memory.handle.close()
	return nil
}
