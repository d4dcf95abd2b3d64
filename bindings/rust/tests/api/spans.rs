//! What runs on any device runs here on the CPU, and with `--ignored` on a GPU that the ranks share.

use std::panic::catch_unwind;
use std::sync::Barrier;
use std::time::Duration;

use allfold::{Buffer, Comm, DType, Device, Element, ErrorKind, Message, Op, Result};
use allfold::{Error, Span, Stream, StreamRef};

use crate::{alone, assert_fails, assert_refused, cpu, ranks, PATIENCE};

const GPU: Device = Device::Cuda(0);

fn values<T: Element>(buffer: &Buffer<T>, stream: StreamRef<'_>) -> Result<Vec<T>> {
    let mut values = vec![T::default(); buffer.len()];
    buffer.read(0, &mut values, stream)?;
    Ok(values)
}

#[test]
fn a_symmetric_buffer_goes_direct_and_outlives_its_communicator() {
    ranks(3, &cpu(), &|comm| {
        let mut buffer = Buffer::<u32>::symmetric(&comm, 30_000)?;
        let elements = buffer.as_mut_slice().unwrap();
        assert!(elements.iter().all(|&element| element == 0));
        elements.iter_mut().zip(0..).for_each(|(element, index)| *element = index << comm.rank());
        comm.all_reduce_in_place(elements, Op::Sum)?;
        assert_eq!(comm.direct_calls()?, 1);
        assert_eq!(Buffer::<u32>::symmetric(&comm, 0)?.as_mut_slice().unwrap().len(), 0);
        drop(comm);
        assert!(values(&buffer, StreamRef::DEFAULT)?.into_iter().eq((0..30_000).map(|i| 7 * i)));
        Ok(())
    });
}

/// No rank may allocate or free while another has work in flight, so they meet before and after it.
fn calls_on(device: Device) {
    let meeting = Barrier::new(2);
    ranks(2, &cpu().device(device), &|comm| {
        let own = (device != Device::Cpu).then(|| Stream::new(device)).transpose()?;
        let stream = own.as_ref().map_or(StreamRef::DEFAULT, StreamRef::from);
        let (calls, rank, peer) = (comm.on(stream), comm.rank(), 1 - comm.rank());
        let mut data = Buffer::<f32>::zeroed(device, 12)?;
        let sent = Buffer::from_slice(device, &[rank as i64 + 5; 3])?;
        let received = Buffer::<i64>::zeroed(device, 3)?;
        data.write(2 * rank, &[rank as f32 + 1.0, -1.0], stream)?;
        meeting.wait();

        let all = data.span();
        calls.all_gather(all.slice(2 * rank..2 * rank + 2), all.slice(..4))?;
        calls.all_reduce(all.slice(..4), all.slice(4..=7), Op::Sum)?;
        // SAFETY: the buffer outlives the stream's work.
        let foreign = unsafe { Span::from_raw_parts(all.slice(8..).as_ptr(), 4, DType::F32) };
        calls.send_receive([
            Message::send_span(all.slice(2 * rank..).slice(..1), peer),
            Message::receive_span(foreign.slice(..1), peer),
        ])?;
        calls.barrier()?;
        calls.wait()?;
        let expected =
            [1.0, -1.0, 2.0, -1.0, 2.0, -2.0, 4.0, -2.0, peer as f32 + 1.0, 0.0, 0.0, 0.0];
        assert_eq!(values(&data, stream)?, expected);

        let (send, receive) = (calls.start_send(sent, peer)?, calls.start_receive(received, peer)?);
        let (received, _sent) = (receive.join(stream)?, send.wait()?);
        assert!(calls.wait_timeout(PATIENCE)?);
        assert_eq!(values(&received, stream)?, [peer as i64 + 5; 3]);
        meeting.wait();
        Ok(())
    });
}

#[test]
fn calls_on_the_cpu() {
    calls_on(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn calls_on_a_gpu() {
    calls_on(GPU);
}

#[test]
fn buffers_and_spans_keep_to_their_bounds_and_types() -> Result<()> {
    let (comm, stream) = (alone(&cpu())?, StreamRef::DEFAULT);
    let long = Buffer::<u64>::zeroed(Device::Cpu, (1 << 17) + 1)?;
    assert!(values(&long, stream)? == vec![0; long.len()]);
    assert!(Buffer::<u8>::zeroed(Device::Cpu, 0)?.span().is_empty());
    assert_refused(Buffer::<u64>::zeroed(Device::Cpu, 1 << 61), "overflows");
    assert_fails(Buffer::<u8>::zeroed(Device::Cpu, 1 << 61), ErrorKind::OutOfMemory, "allocating");

    let mut floats = Buffer::<f32>::zeroed(Device::Cpu, 4)?;
    let mut bytes = Buffer::<u8>::zeroed(Device::Cpu, 4)?;
    assert_refused(floats.write(3, &[0.0; 2], stream), "2 elements at offset 3 do not fit");
    assert_refused(floats.read(1 << 62, &mut [0.0], stream), "do not fit a buffer of 4");
    let (calls, all) = (comm.on(stream), floats.span());
    assert_refused(calls.all_reduce(all, bytes.span(), Op::Sum), "holds U8, but must hold F32");
    assert_refused(calls.all_reduce(all.slice(..3), all.slice(1..), Op::Sum), "overlap");
    assert!(catch_unwind(|| all.slice(2..5)).is_err());
    assert!(catch_unwind(|| all.slice(..=usize::MAX)).is_err());
    assert!(Stream::new(Device::Cpu).is_err());
    Ok(())
}

#[test]
fn a_scope_is_closed_however_it_ends() -> Result<()> {
    let comm = alone(&cpu())?;
    let mut buffer = Buffer::<f32>::zeroed(Device::Cpu, 4)?;
    // SAFETY: nothing is captured, and the buffer outlives its registration.
    unsafe {
        assert_refused(comm.capture_scope(|| comm.send(&[0], 1)), "peer 1");
        let panic = || -> Result<()> { std::panic::resume_unwind(Box::new(())) };
        assert!(catch_unwind(|| comm.capture_scope(panic)).is_err());
        let nested = comm.capture_scope(|| Ok::<_, Error>(comm.clear_captures()))?;
        assert_fails(nested, ErrorKind::InvalidState, "a capture scope is open");
        comm.register(buffer.span())?;
    }
    comm.unregister(buffer.span())?;
    assert_refused(comm.unregister(buffer.span()), "not registered");
    comm.clear_captures()
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_on_a_gpu() {
    let meeting = Barrier::new(2);
    ranks(2, &cpu().device(GPU), &|comm| {
        let mut stream = Stream::new(GPU)?;
        let mut data = Buffer::from_slice(GPU, &[comm.rank() as i32 + 1; 4])?;
        assert_refused(stream.capture(|_| comm.barrier()), "use Comm::on");
        let all = data.span();
        let record = || stream.capture(|stream| comm.on(stream).all_reduce(all, all, Op::Sum));
        // SAFETY: the buffer outlives the registration.
        let mut graph = unsafe { comm.capture_scope(record) }?;
        meeting.wait();
        for _ in 0..2 {
            // SAFETY: the buffer and the communicator outlive the wait.
            unsafe { graph.launch(&stream) }?;
        }
        comm.on(&stream).wait()?;
        stream.wait()?;
        assert_eq!(values(&data, (&stream).into())?, [6; 4]);
        comm.clear_captures()?;
        meeting.wait();
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memory_of_another_device_is_refused() -> Result<()> {
    let (on_cpu, on_gpu): (Comm, _) = (alone(&cpu())?, alone(&cpu().device(GPU))?);
    let mut buffer = Buffer::<u8>::zeroed(GPU, 4)?;
    let refusal = on_cpu.on(StreamRef::DEFAULT).broadcast(buffer.span(), 0);
    assert_refused(refusal, "is on cuda:0, but the communicator is on cpu");
    let calls = on_gpu.on(StreamRef::DEFAULT);
    assert_refused(calls.send_receive([Message::send(&[0], 0)]), "is on cpu");
    assert_refused(on_gpu.start_send(vec![0], 0), "use Comm::on");

    // Dropping a held request starts the batch before its buffer is freed.
    let send = calls.start_send(Buffer::from_slice(GPU, &[7u8; 4])?, 0)?;
    let receive = calls.start_receive(buffer, 0)?;
    drop(send);
    assert!(receive.wait_timeout(Duration::ZERO)?);
    assert_eq!(values(&receive.wait()?, StreamRef::DEFAULT)?, [7; 4]);
    Ok(())
}
