use allfold::{Bf16, Comm, Element, Op, Result, F16, F8E4M3, F8E5M2};

use crate::{alone, assert_refused, cpu, ranks};

#[test]
fn every_collective() {
    ranks(2, &cpu(), &|comm| {
        let rank = comm.rank();
        let input = [[1, 2, 3, 4], [10, 20, 30, 40]][rank];
        let (mut two, mut four, mut eight) = ([0; 2], [0; 4], [0; 8]);

        comm.all_reduce(&input, &mut four, Op::Sum)?;
        assert_eq!(four, [11, 22, 33, 44]);
        comm.all_gather(&input, &mut eight)?;
        assert_eq!(eight, [1, 2, 3, 4, 10, 20, 30, 40]);
        comm.all_gather_v(&input[..1 + 2 * rank], &mut four, &[1, 3])?;
        assert_eq!(four, [1, 10, 20, 30]);
        comm.reduce_scatter(&input, &mut two, Op::Sum)?;
        assert_eq!(two, [[11, 22], [33, 44]][rank]);
        comm.broadcast(&mut two, 1)?;
        assert_eq!(two, [33, 44]);
        comm.reduce(&input[..2], Some(&mut two), Op::Prod, 1)?;
        assert_eq!(two, [[33, 44], [10, 40]][rank]);
        comm.gather(&input[2..], (rank == 1).then_some(&mut four[..]), 1)?;
        assert_eq!(four, [[1, 10, 20, 30], [3, 4, 30, 40]][rank]);
        comm.scatter((rank == 1).then_some(&input[..]), &mut two, 1)?;
        assert_eq!(two, [[10, 20], [30, 40]][rank]);
        comm.all_to_all(&input, &mut four)?;
        assert_eq!(four, [[1, 2, 10, 20], [3, 4, 30, 40]][rank]);
        comm.all_to_all_transpose(&input, &mut four, 1)?;
        assert_eq!(four, [[1, 10, 2, 20], [3, 30, 4, 40]][rank]);

        let (sent, received) = [([1, 3], [1, 0]), ([0, 4], [3, 4])][rank];
        let output = &mut eight[..received.iter().sum()];
        comm.all_to_all_v(&input, &sent, output, &received)?;
        assert_eq!(output, [&[1][..], &[2, 3, 4, 10, 20, 30, 40]][rank]);

        comm.all_reduce_in_place::<f32>(&mut [], Op::Sum)?;
        comm.barrier()
    });
}

#[test]
fn the_fused_norm() {
    ranks(2, &cpu(), &|comm| {
        let (mut data, mut residual) = ([1.0f32, -1.0, 0.0, 2.0], [1.0, -1.0, 3.0, -1.0]);
        comm.all_reduce_rms_norm(&mut data, &mut residual, &[4.0, 8.0], 7.0)?;
        assert_eq!((data, residual), ([3.0, -6.0, 3.0, 6.0], [3.0, -3.0, 3.0, 3.0]));
        Ok(())
    });
}

#[test]
fn the_fused_norm_in_other_forms() {
    use allfold::{Bf16, Norm, F8E4M3};
    let half = |value: f32| Bf16((value.to_bits() >> 16) as u16);
    ranks(2, &cpu(), &|comm| {
        let mut data = [1.5, -1.5, 0.0, 0.0].map(half);
        let (mut codes, mut scales) = ([F8E4M3(9); 4], [9.0; 2]);
        let norm = Norm::rms(&[6.0f32, 13.0], 7.0).weight_offset(1.0);
        comm.all_reduce_norm(&mut data, None, norm.fp8_per_row(&mut codes, &mut scales))?;
        assert_eq!(data.map(|each| each.0), [5.25, -10.5, 0.0, 0.0].map(|each| half(each).0));
        assert_eq!(scales, [10.5 / 448.0, 1.0 / (448.0 * 512.0)]);
        assert_eq!(codes.map(|each| each.0), [0x76, 0xfe, 0, 0]);

        let (mut data, mut residual) = ([1.0f32, -1.0], [1.0, -1.0]);
        let fp8 = norm.static_fp8(&mut codes[..2], &0.75);
        comm.all_reduce_norm(&mut data, Some(&mut residual), fp8)?;
        assert_eq!((data, residual), ([5.25, -10.5], [3.0, -3.0]));
        assert_eq!([codes[0].0, codes[1].0], [0x4e, 0xd6]);

        let wrong = norm.fp8_per_row(&mut codes[..2], &mut scales);
        assert_refused(comm.all_reduce_norm(&mut data, None, wrong), "scales has 2 elements");
        let wrong = Norm::rms(&[1.0f64], 0.0);
        assert_refused(comm.all_reduce_norm(&mut data, None, wrong), "weight_dtype is float64");
        Ok(())
    });
}

fn reduced<T: Element>(comm: &Comm, values: [T; 2], op: Op) -> Result<T> {
    let mut data = [values[comm.rank()]];
    comm.all_reduce_in_place(&mut data, op)?;
    Ok(data[0])
}

#[test]
fn every_operator_and_type() {
    ranks(2, &cpu(), &|comm| {
        use Op::*;
        let ops = [Sum, Prod, Max, Min, Avg, BitAnd, BitOr, BitXor];
        for (op, expected) in ops.into_iter().zip([18, 72, 12, 6, 9, 4, 14, 10]) {
            assert_eq!(reduced(&comm, [12, 6], op)?, expected, "{op:?}");
        }
        macro_rules! check_sign_and_width {
            ($($type:ty),*) => {$(
                assert_eq!(reduced(&comm, [<$type>::MAX, <$type>::MIN], Max)?, <$type>::MAX);
                assert_eq!(reduced(&comm, [<$type>::MAX, !0], Max)?, <$type>::MAX);
                assert_eq!(reduced(&comm, [1, !0 as $type], Min)?, (!0 as $type).min(1));
            )*};
        }
        check_sign_and_width!(i8, u8, i16, u16, i32, u32, i64, u64);
        assert_eq!(reduced(&comm, [0.1f64, 0.2], Sum)?, 0.1 + 0.2);
        // 1 + 2 = 3
        assert_eq!(reduced(&comm, [F16(0x3c00), F16(0x4000)], Sum)?.0, 0x4200);
        assert_eq!(reduced(&comm, [F8E4M3(0x38), F8E4M3(0x40)], Sum)?.0, 0x44);
        assert_eq!(reduced(&comm, [F8E5M2(0x3c), F8E5M2(0x40)], Sum)?.0, 0x42);
        let (input, mut output) = ([[0x3f80], [0x4000]][comm.rank()], [0]);
        comm.all_reduce(Bf16::cast_slice(&input), Bf16::cast_slice_mut(&mut output), Sum)?;
        assert_eq!(output, [0x4040]);
        Ok(())
    });
}

#[test]
fn what_does_not_fit_is_refused_and_fails_nothing() {
    ranks(2, &cpu(), &|comm| {
        let (input, output, rank) = (&[0.0f32; 4], &mut [0.0f32; 3], comm.rank());
        let short = "output has 3 elements, but must have";
        assert_refused(comm.all_reduce(input, output, Op::Sum), short);
        assert_refused(comm.all_gather(&input[..3], output), short);
        assert_refused(comm.all_gather_v(&input[..2], output, &[2, 2]), short);
        assert_refused(comm.reduce(input, Some(output), Op::Sum, rank), short);
        assert_refused(comm.gather(&input[..3], Some(output), rank), short);
        assert_refused(comm.all_to_all(input, output), short);
        assert_refused(comm.all_to_all_v(input, &[2, 2], output, &[2, 2]), short);
        assert_refused(comm.all_to_all_transpose(input, output, 2), short);

        let short = "input has 4 elements, but must have";
        assert_refused(comm.reduce_scatter(input, output, Op::Sum), short);
        assert_refused(comm.scatter(Some(input), output, rank), short);
        assert_refused(comm.all_to_all_v(input, &[3, 2], output, &[1, 2]), short);
        assert_refused(comm.all_gather_v(input, output, &[1, 2]), short);

        assert_refused(comm.all_gather_v(input, output, &[3]), "1 counts, but there are 2 ranks");
        assert_refused(comm.all_gather_v(input, output, &[usize::MAX, 4]), "counts overflows");
        assert_refused(comm.all_to_all_v(input, &[2, 2], output, &[3]), "output_counts has 1");
        assert_refused(comm.all_to_all(&input[..3], output), "world size, 2, does not divide");
        assert_refused(comm.all_to_all_transpose(&input[..3], output, 0), "columns, 0, does not");
        assert_refused(comm.all_to_all_transpose(&input[..3], output, 1), "rows is 3");
        assert_refused(comm.all_reduce_rms_norm(output, &mut [0.0; 3], input, 0.0), "length, 4,");
        assert_refused(comm.all_reduce_rms_norm(output, &mut [], &[1.0], 0.0), "residual has 0");
        assert_refused(comm.reduce(input, None, Op::Sum, rank), "the root needs one");
        assert_refused(comm.broadcast(output, 2), "root 2 is out of range");
        assert_refused(comm.broadcast(output, 1 << 32), "root 4294967296 is out of range");
        assert_refused(comm.send(input, 1 << 32), "peer 4294967296 is out of range");
        assert_refused(comm.all_reduce_in_place(output, Op::BitOr), "does not take the dtype");
        comm.barrier()
    });
}

#[test]
fn the_route_and_its_counters() -> Result<()> {
    let comm = alone(&cpu())?;
    let route = comm.route(allfold::Collective::AllReduce, 3, i16::DTYPE)?;
    assert_eq!((route.backend, route.backend.to_string()), (allfold::Backend::HOST, "host".into()));
    assert_eq!(format!("{:?}", route.algorithm), "one_shot");
    assert!(!route.reason.is_empty());
    comm.all_reduce_in_place(&mut [0i16; 3], Op::Sum)?;
    let counters = comm.counters(route.backend, route.algorithm)?;
    assert_eq!((counters.calls, counters.bytes, comm.direct_calls()?), (1, 6, 0));
    assert!(comm.wait_time(0)?.is_zero());
    assert_refused(comm.wait_time(1), "peer 1 is out of range");
    Ok(())
}
