//! Sums an array over the ranks, through the declarations that bindgen writes to allfold.rs.
//! docs/c.md has the commands that build and run it.

#[allow(dead_code, non_camel_case_types, non_upper_case_globals)]
mod allfold;

use allfold::*;
use std::ffi::CStr;
use std::ptr::null_mut;

/// Turns what a call returned into a `Result`.
///
/// # Safety
///
/// `error` must be null, or an error that the caller owns and does not use again.
unsafe fn check(error: *mut allfold_error) -> Result<(), String> {
    if error.is_null() {
        return Ok(());
    }
    let message = CStr::from_ptr(allfold_error_get_message(error));
    let message = message.to_string_lossy().into_owned();
    allfold_error_free(error);
    Err(message)
}

/// A rank on the CPU. It owns the handle, which is valid until it is dropped.
struct Communicator(*mut allfold_comm);

impl Communicator {
    fn from_env() -> Result<Self, String> {
        let (mut config, mut comm) = (null_mut(), null_mut());
        // SAFETY: the configuration is used only between its making and its release.
        unsafe {
            check(allfold_config_new(&mut config))?;
            let joined = check(allfold_config_set_device(config, ALLFOLD_DEVICE_CPU))
                .and_then(|()| check(allfold_comm_new_from_env(config, &mut comm)));
            allfold_config_free(config);
            joined.map(|()| Self(comm))
        }
    }

    fn rank(&self) -> i32 {
        // SAFETY: the handle is valid.
        unsafe { allfold_comm_get_rank(self.0) }
    }

    fn sum(&self, values: &mut [f32]) -> Result<(), String> {
        let (data, count) = (values.as_mut_ptr().cast(), values.len() as u64);
        let (dtype, op) = (ALLFOLD_DTYPE_FLOAT32, ALLFOLD_OP_SUM);
        // SAFETY: on the CPU the call has finished with the slice when it returns.
        unsafe {
            check(allfold_comm_all_reduce(
                self.0, data, count, dtype, op, 0, data,
            ))
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the handle.
        unsafe { allfold_comm_free(self.0) }
    }
}

fn main() -> Result<(), String> {
    let comm = Communicator::from_env()?;
    let mut values = [1.0, comm.rank() as f32];
    comm.sum(&mut values)?;
    println!("rank {}: {} {}", comm.rank(), values[0], values[1]);
    Ok(())
}
