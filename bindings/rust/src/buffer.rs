//! Memory that the crate owns.

use std::fmt;
use std::marker::PhantomData;
use std::mem::{size_of, size_of_val};
use std::ptr::{null_mut, NonNull};

use crate::comm::Comm;
use crate::element::Element;
use crate::error::{check, invalid, Result};
use crate::machine::Device;
use crate::span::Span;
use crate::stream::StreamRef;
use crate::sys;

/// Elements on the CPU or a GPU. Dropping one on a GPU waits for all work on the device.
pub struct Buffer<T: Element> {
    raw: NonNull<sys::allfold_buffer>,
    len: usize,
    device: Device,
    elements: PhantomData<T>,
}

// SAFETY: any thread may make any call.
unsafe impl<T: Element> Send for Buffer<T> {}
// SAFETY: a shared reference only reads.
unsafe impl<T: Element> Sync for Buffer<T> {}

impl<T: Element> Buffer<T> {
    /// Allocates `len` zeros.
    pub fn zeroed(device: Device, len: usize) -> Result<Self> {
        Self::uninitialised(device, len)?.cleared()
    }

    /// Allocates `len` zeros that the other ranks of `comm` map. Large calls need no staging copy
    /// where every rank's data is in such buffers. It may outlive `comm`. After a failure, a peer's
    /// kernel may write to it until that kernel has returned. Collective.
    pub fn symmetric(comm: &Comm, len: usize) -> Result<Self> {
        // SAFETY: the handle is valid, and the output is a place for one.
        let new =
            |size, raw| Ok(unsafe { sys::allfold_buffer_new_symmetric(comm.as_raw(), size, raw) });
        Self::made_by(comm.device(), len, new)?.cleared()
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(device: Device, values: &[T]) -> Result<Self> {
        let mut buffer = Self::uninitialised(device, values.len())?;
        buffer.write(0, values, StreamRef::DEFAULT)?;
        Ok(buffer)
    }

    fn cleared(mut self) -> Result<Self> {
        const CHUNK_BYTES: usize = 1 << 20;
        let len = self.len;
        let zeros = vec![T::default(); len.min(CHUNK_BYTES / size_of::<T>())];
        for offset in (0..len).step_by(zeros.len().max(1)) {
            self.write(offset, &zeros[..zeros.len().min(len - offset)], StreamRef::DEFAULT)?;
        }
        Ok(self)
    }

    fn uninitialised(device: Device, len: usize) -> Result<Self> {
        // SAFETY: the output is a place for a handle.
        let new = |size, raw| Ok(unsafe { sys::allfold_buffer_new(device.to_raw()?, size, raw) });
        Self::made_by(device, len, new)
    }

    /// The caller writes all of it before anyone else sees it.
    fn made_by(
        device: Device,
        len: usize,
        new: impl FnOnce(usize, *mut *mut sys::allfold_buffer) -> Result<*mut sys::allfold_error>,
    ) -> Result<Self> {
        let size = len
            .checked_mul(size_of::<T>())
            .ok_or_else(|| invalid(format!("the size of {len} elements overflows")))?;
        let mut raw = null_mut();
        let error = new(size, &mut raw)?;
        // SAFETY: the error is ours, and on success the handle is set.
        let raw = unsafe {
            check(error)?;
            NonNull::new_unchecked(raw)
        };
        Ok(Self { raw, len, device, elements: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// All the elements, to give to a call.
    pub fn span(&mut self) -> Span<'_> {
        // SAFETY: on the CPU, calls end within the exclusive borrow. On a GPU they outlast it, but
        // freeing waits for them, and the host only ever copies that memory.
        unsafe {
            let data = sys::allfold_buffer_get_data(self.raw.as_ptr());
            Span::on(self.device, data.cast::<T>(), self.len)
        }
    }

    /// The elements in place, if they are on the CPU.
    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        if self.device != Device::Cpu {
            return None;
        }
        // SAFETY: the elements are initialised and aligned, and no peer writes to them on the CPU.
        unsafe {
            let data = NonNull::new(sys::allfold_buffer_get_data(self.raw.as_ptr()).cast::<T>());
            Some(std::slice::from_raw_parts_mut(
                data.unwrap_or(NonNull::dangling()).as_ptr(),
                self.len,
            ))
        }
    }

    /// Copies `values` to the elements from `offset` on, after the work on `stream`, and waits.
    pub fn write<'s>(
        &mut self,
        offset: usize,
        values: &[T],
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        let (offset, size) = (self.byte_offset(offset, values)?, size_of_val(values));
        let (source, stream) = (values.as_ptr().cast(), stream.into().as_raw());
        // SAFETY: the slice has that size, and the copy has ended when the call returns.
        unsafe { check(sys::allfold_buffer_write(self.raw.as_ptr(), offset, source, size, stream)) }
    }

    /// Copies the elements from `offset` on to `values`, after the work on `stream`, and waits. It
    /// does not report failed collectives: [`wait`](crate::OnStream::wait) first.
    pub fn read<'s>(
        &self,
        offset: usize,
        values: &mut [T],
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        let (offset, size) = (self.byte_offset(offset, values)?, size_of_val(values));
        let (target, stream) = (values.as_mut_ptr().cast(), stream.into().as_raw());
        // SAFETY: the slice has that size, any bits are a value, and the copy has ended on return.
        unsafe { check(sys::allfold_buffer_read(self.raw.as_ptr(), offset, size, stream, target)) }
    }

    fn byte_offset(&self, offset: usize, values: &[T]) -> Result<usize> {
        let (count, len) = (values.len(), self.len);
        if offset > len || count > len - offset {
            return Err(invalid(format!(
                "{count} elements at offset {offset} do not fit a buffer of {len}"
            )));
        }
        Ok(offset * size_of::<T>())
    }
}

impl<T: Element> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { sys::allfold_buffer_free(self.raw.as_ptr()) }
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Buffer")
            .field("dtype", &T::DTYPE)
            .field("len", &self.len)
            .field("device", &self.device)
            .finish()
    }
}
