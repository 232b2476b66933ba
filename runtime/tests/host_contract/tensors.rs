//! Making, viewing and copying tensors.

use half::bf16;
use nibble_moe_codegen::DType;
use nibble_moe_runtime::{Device, Tensor};

use crate::support::{assert_refused, devices};

fn counting(shape: &[usize]) -> Tensor {
    let values: Vec<i32> = (0..).take(shape.iter().product()).collect();
    Tensor::from_slice(shape, &values).unwrap()
}

fn values(tensor: &Tensor) -> Vec<i32> {
    tensor.to_vec().unwrap()
}

#[test]
fn views_read_their_own_part() {
    for device in devices() {
        let whole = counting(&[3, 2, 4]).to(&device).unwrap();
        let columns = whole.columns(1..3).unwrap();
        assert_eq!((columns.shape(), columns.row_stride()), (&[3, 2, 2][..], 4));
        assert_eq!(values(&columns.rows(1..3).unwrap()), [9, 10, 13, 14, 17, 18, 21, 22]);
        assert_eq!(values(&whole.rows(2..3).unwrap()), Vec::from_iter(16..24));
        assert_eq!(values(&whole.rows(3..3).unwrap()), []);
        assert_eq!(values(&counting(&[5]).to(&device).unwrap().rows(1..3).unwrap()), [1, 2]);
        assert_refused(whole.rows(2..4), &["I32 [3, 2, 4]", "rows 2..4"]);
        assert_refused(whole.columns(0..5), &["columns 0..5"]);
    }
}

#[test]
fn a_write_through_a_view_changes_that_part_for_every_handle() {
    for device in devices() {
        for from in devices() {
            let whole = Tensor::zeros(&device, DType::I32, &[2, 4]).unwrap();
            let source = counting(&[2, 3]).to(&from).unwrap().columns(1..3).unwrap();
            whole.columns(2..4).unwrap().copy_from(&source).unwrap();
            assert_eq!(values(&whole), [0, 0, 1, 2, 0, 0, 4, 5]);
        }
    }
}

#[test]
fn overlapping_parts_of_one_tensor_can_be_copied() {
    for device in devices() {
        let whole = counting(&[4, 1]).to(&device).unwrap();
        whole.rows(1..4).unwrap().copy_from(&whole.rows(0..3).unwrap()).unwrap();
        assert_eq!(values(&whole), [0, 0, 1, 2]);
    }
}

#[test]
fn a_copy_has_memory_of_its_own() {
    for device in devices() {
        let original = counting(&[3]).to(&device).unwrap();
        let mut copy = original.to(&device).unwrap();
        copy.copy_from(&Tensor::zeros(&device, DType::I32, &[3]).unwrap()).unwrap();
        assert_eq!((values(&original), values(&copy)), (vec![0, 1, 2], vec![0, 0, 0]));
    }
}

#[test]
fn borrowed_bytes_need_no_alignment_and_are_never_written() {
    static BYTES: [u8; 9] = [0, 1, 0, 0, 0, 2, 0, 0, 0];
    let mut tensor = Tensor::from_bytes(DType::I32, &[2], &BYTES[1..]).unwrap();
    assert_eq!(values(&tensor), [1, 2]);
    tensor.copy_from(&counting(&[2])).unwrap();
    assert_eq!(values(&tensor), [0, 1]);
    assert_eq!(BYTES, [0, 1, 0, 0, 0, 2, 0, 0, 0]);
}

#[test]
fn a_stack_behaves_as_one_tensor() {
    let whole = counting(&[3, 4]);
    let stack = Tensor::stack([2, 0, 1].map(|row| whole.rows(row..row + 1).unwrap())).unwrap();
    let scalars = Tensor::stack([7, 8].map(|n| Tensor::from_slice(&[], &[n]).unwrap())).unwrap();
    assert_eq!((stack.shape(), scalars.shape()), (&[3, 1, 4][..], &[2][..]));
    for device in devices() {
        let moved = |tensor: Tensor| values(&tensor.to(&device).unwrap());
        assert_eq!(moved(stack.rows(0..2).unwrap()), [8, 9, 10, 11, 0, 1, 2, 3]);
        assert_eq!(moved(stack.columns(3..4).unwrap()), [11, 3, 7]);
        assert_eq!(moved(scalars.clone()), [7, 8]);
    }
    stack.rows(1..2).unwrap().copy_from(&stack.rows(0..1).unwrap()).unwrap();
    assert_eq!(values(&stack.columns(0..1).unwrap()), [8, 8, 4]);
    assert_eq!(values(&whole), Vec::from_iter(0..12));
}

#[test]
fn a_hosts_own_memory_is_read_and_written_in_place() {
    let mut memory = [1, 2, 3, 4, 5, 6];
    let address = memory.as_mut_ptr() as u64;
    // SAFETY: the array holds two rows three apart, and is left alone until the tensor is gone.
    let borrow = |address, stride| unsafe {
        Tensor::from_raw(&Device::cpu(), address, DType::I32, &[2, 2], stride)
    };
    assert_refused(borrow(address, 1), &["1 elements apart"]);
    assert_refused(borrow(0, 3), &["null"]);
    let mut tensor = borrow(address, 3).unwrap();
    assert_eq!(values(&tensor), [1, 2, 4, 5]);
    tensor.copy_from(&counting(&[2, 2])).unwrap();
    drop(tensor);
    assert_eq!(memory, [0, 1, 3, 2, 3, 6]);
}

#[test]
fn mistakes_are_named() {
    let cpu = Device::cpu();
    assert_refused(Tensor::from_slice(&[2, 2], &[1.0f32; 3]), &["F32 [2, 2]", "16 bytes", "12"]);
    assert_refused(Tensor::zeros(&cpu, DType::F32, &[usize::MAX, 2]), &["larger than any memory"]);
    assert_refused(counting(&[2]).to_vec::<bf16>(), &["I32 [2]", "BF16"]);
    assert_refused(counting(&[2]).copy_from(&counting(&[3])), &["I32 [3]", "I32 [2]"]);
    assert_refused(Tensor::stack([]), &["no tensors"]);
    assert_refused(Tensor::stack([counting(&[2]), counting(&[3])]), &["tensor 1", "I32 [3]"]);
    for device in devices() {
        assert_refused(Tensor::zeros(&device, DType::U8, &[1 << 60]), &["could not allocate"]);
    }
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    let message = Device::cuda(1000).unwrap_err().to_string();
    assert!(message.contains("CPU device") || message.contains("device 1000"), "{message}");
}
