//! Typed, shaped handles to host or device memory.

mod check;
mod copy;
mod element;
mod host;
mod order;
mod piece;

use std::{
    hint,
    ops::Range,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use itertools::Itertools;
use nibble_moe_codegen::DType;
use nibble_moe_reference::threads;

use crate::{
    Error, Result,
    cuda::{Allocation, Context, Rows, Transfer},
    device::Device,
};
use piece::{HostMemory, Pieces};

pub(crate) use check::{check_buffers, stride};
pub use element::Element;
pub use host::{all_to_host, from_host, to_host, widen};
pub(crate) use host::{expert_ids, lend_to_host};
pub(crate) use order::{Accesses, claim};

/// A row-major array in host or device memory, possibly with gaps between its rows.
///
/// A tensor is a handle: its clones and views share one memory, which lives as long as any of
/// them. A row is a run along the last axis.
///
/// On a GPU, allocating one and dropping its last handle wait for all queued work.
#[derive(Clone, derive_more::Debug)]
#[debug("Tensor({} on {})", self.describe(), self.device())]
pub struct Tensor {
    memory: Arc<Memory>,
    /// From the start of the memory, in bytes.
    offset: usize,
    dtype: DType,
    shape: Arc<[usize]>,
    /// In elements.
    row_stride: usize,
}

enum Memory {
    Host(Mutex<HostMemory>),
    /// A host's own memory, at this address.
    BorrowedHost(u64),
    Gpu(GpuMemory),
}

pub(crate) struct GpuMemory {
    context: &'static Context,
    address: u64,
    _owned: Option<Allocation>,
    /// It is locked while work on the memory is being queued.
    uses: Mutex<Vec<order::Use>>,
}

impl Tensor {
    /// A host tensor over little-endian bytes, such as part of a mapped file, with no copy. The
    /// bytes need no alignment and are never changed: writing to the tensor copies them first.
    pub fn from_bytes(
        dtype: DType,
        shape: &[usize],
        bytes: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self> {
        Self::on_host(dtype, shape, HostMemory::Lent(Pieces::of(vec![Bytes::from_owner(bytes)])))
    }

    /// A host tensor with a copy of these values.
    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        let mut bytes = zeroed::<u8>(size_of_val(values))?;
        bytes.copy_from_slice(bytemuck::cast_slice(values));
        Self::on_host(T::DTYPE, shape, HostMemory::Own(bytes.into()))
    }

    /// Joins host tensors of one type and shape along a new first axis, with no copy. Later writes
    /// to the pieces do not show in the result.
    pub fn stack(pieces: impl IntoIterator<Item = Self>) -> Result<Self> {
        let tensors: Vec<Self> = pieces.into_iter().collect();
        let Some(first) = tensors.first() else {
            return Err(Error::tensor("there are no tensors to stack; pass at least one".into()));
        };
        let pieces = tensors.iter().enumerate().map(|(index, tensor)| {
            if tensor.gpu().is_some() {
                return Err(Error::tensor(format!(
                    "tensor {index} of the stack is on {}, but only host tensors can be stacked",
                    tensor.device()
                )));
            }
            if (tensor.dtype, tensor.shape()) != (first.dtype, first.shape()) {
                return Err(Error::tensor(format!(
                    "tensor {index} of the stack is {}, but the first is {}",
                    tensor.describe(),
                    first.describe()
                )));
            }
            tensor.bytes()
        });
        let shape = [&[tensors.len()], first.shape()].concat();
        Self::on_host(first.dtype, &shape, HostMemory::Lent(Pieces::of(pieces.try_collect()?)))
    }

    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::filled(device, dtype, shape, 0)
    }

    /// A tensor with this value in every byte.
    #[doc(hidden)]
    pub fn filled(device: &Device, dtype: DType, shape: &[usize], byte: u8) -> Result<Self> {
        let tensor = Self::allocate(device, dtype, shape)?;
        let bytes = tensor.byte_count();
        if let Some(context) = device.0 {
            // SAFETY: the range is the new allocation.
            Transfer::run(&context.enter()?, |to| unsafe { to.fill(tensor.extent(), byte) })?;
        } else if byte != 0 {
            ensure_room(bytes)?;
            tensor.write_host(&vec![byte; bytes]);
        }
        Ok(tensor)
    }

    /// Borrows a host's memory on `device`. `row_stride` counts the elements from the start of one
    /// row to the start of the next.
    ///
    /// # Safety
    /// Every row is valid memory of that device, for reading and, if the tensor is written, for
    /// writing. It stays so while the tensor, its clones, its views or work queued on them exist.
    /// Nothing else writes it while it is read, or touches it while it is written.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
        row_stride: usize,
    ) -> Result<Self> {
        let bytes = size_of(dtype, shape)?;
        let memory = match device.0 {
            Some(context) => Memory::gpu(context, address, None),
            None => Memory::BorrowedHost(address),
        };
        let mut tensor = Self::dense(memory, dtype, shape);
        let rows = tensor.extent().count;
        if bytes > 0 && rows > 1 {
            if row_stride < tensor.row_stride || size_of(dtype, &[rows, row_stride]).is_err() {
                return Err(Error::tensor(format!(
                    "the rows of a {} tensor cannot be {row_stride} elements apart; pass a \
                     row-major tensor whose rows do not overlap",
                    tensor.describe()
                )));
            }
            tensor.row_stride = row_stride;
        }
        if bytes > 0 && address == 0 {
            return Err(Error::tensor(format!(
                "a {} tensor has a null address",
                tensor.describe()
            )));
        }
        Ok(tensor)
    }

    /// A tensor with whatever contents its memory last had.
    #[doc(hidden)]
    pub fn allocate(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = size_of(dtype, shape)?;
        let Some(context) = device.0 else {
            return Self::on_host(dtype, shape, HostMemory::Own(zeroed::<u8>(bytes)?.into()));
        };
        let allocation = Allocation::new(&context.enter()?, bytes)?;
        Ok(Self::dense(Memory::gpu(context, allocation.address, Some(allocation)), dtype, shape))
    }

    fn on_host(dtype: DType, shape: &[usize], memory: HostMemory) -> Result<Self> {
        let Pieces { count, size, .. } = memory.clone().pieces();
        let (needed, given) = (size_of(dtype, shape)?, count * size);
        if needed != given {
            return Err(Error::tensor(format!(
                "a {dtype} {shape:?} tensor has {needed} bytes, but {given} were given"
            )));
        }
        Ok(Self::dense(Memory::Host(Mutex::new(memory)), dtype, shape))
    }

    fn dense(memory: Memory, dtype: DType, shape: &[usize]) -> Self {
        let row_stride = shape.last().copied().unwrap_or(1);
        Self { memory: Arc::new(memory), offset: 0, dtype, shape: shape.into(), row_stride }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements from the start of one row to the start of the next.
    pub fn row_stride(&self) -> usize {
        self.row_stride
    }

    /// Where its memory is.
    pub fn device(&self) -> Device {
        Device(self.gpu().map(|memory| memory.context))
    }

    /// A view of part of the first axis, such as the first tokens of a larger buffer.
    pub fn rows(&self, range: Range<usize>) -> Result<Self> {
        let step = match self.shape() {
            [_, between @ .., _] => between.iter().product::<usize>() * self.row_stride,
            _ => 1,
        };
        self.narrow("rows", 0, range, step)
    }

    /// A view of part of the last axis. It keeps the row stride.
    pub fn columns(&self, range: Range<usize>) -> Result<Self> {
        self.narrow("columns", self.shape.len().saturating_sub(1), range, 1)
    }

    fn narrow(&self, what: &str, axis: usize, range: Range<usize>, step: usize) -> Result<Self> {
        if self.shape.get(axis).is_none_or(|&size| range.start > range.end || range.end > size) {
            return Err(Error::tensor(format!(
                "a {} tensor has no {what} {range:?}",
                self.describe()
            )));
        }
        let mut shape = self.shape.to_vec();
        shape[axis] = range.len();
        let offset = self.offset + range.start * step * self.dtype.size();
        Ok(Self { offset, shape: shape.into(), ..self.clone() })
    }

    /// Its type and shape, for messages.
    pub(crate) fn describe(&self) -> String {
        format!("{} {:?}", self.dtype, self.shape)
    }

    pub(crate) fn gpu(&self) -> Option<&GpuMemory> {
        match &*self.memory {
            Memory::Gpu(memory) => Some(memory),
            Memory::Host(_) | Memory::BorrowedHost(_) => None,
        }
    }

    /// The bytes that it covers. Host memory of our own counts from address 0.
    pub(crate) fn extent(&self) -> Rows {
        let start = match &*self.memory {
            Memory::Host(_) => 0,
            Memory::BorrowedHost(address) | Memory::Gpu(GpuMemory { address, .. }) => *address,
        };
        let (width, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        Rows {
            address: start + self.offset as u64,
            count: outer.iter().product(),
            width: width * self.dtype.size(),
            pitch: self.row_stride * self.dtype.size(),
        }
    }

    /// Where a kernel finds it.
    #[doc(hidden)]
    pub fn address(&self) -> u64 {
        self.extent().address
    }

    /// The bytes of its elements.
    #[doc(hidden)]
    pub fn byte_count(&self) -> usize {
        self.extent().bytes()
    }

    /// Whether it starts at a multiple of `bytes`. The CPU reads any address, so on the host only a
    /// view's offset counts, and a call that would fail on a GPU fails there too.
    pub(crate) fn is_aligned(&self, bytes: u64) -> bool {
        let start = self.gpu().map_or(0, |memory| memory.address) + self.offset as u64;
        start.is_multiple_of(bytes) || self.shape.contains(&0)
    }

    /// Whether writing one could change the other.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let same_addresses = match (&*self.memory, &*other.memory) {
            (Memory::Gpu(_), Memory::Gpu(_)) => true,
            (Memory::BorrowedHost(_), Memory::BorrowedHost(_)) => true,
            _ => Arc::ptr_eq(&self.memory, &other.memory),
        };
        same_addresses && self.extent().overlaps(other.extent())
    }
}

/// A host tensor whose bytes `make` gives whenever they are read, in `pieces` equal parts: one, or
/// one for each index of the first axis. It must give the same bytes every time that `check`,
/// which goes before each reading, has passed.
pub fn computed_tensor(
    dtype: DType,
    shape: &[usize],
    pieces: usize,
    check: impl Fn() -> Result<()> + Send + Sync + 'static,
    make: impl Fn(usize) -> Bytes + Send + Sync + 'static,
) -> Result<Tensor> {
    let size = size_of(dtype, shape)? / pieces;
    let get = Arc::new(move |index| {
        let bytes = threads::run(|| make(index));
        assert_eq!(bytes.len(), size, "a computed piece has the size of its tensor's");
        bytes
    });
    let pieces = Pieces { count: pieces, size, get, check: Some(Arc::new(check)) };
    Tensor::on_host(dtype, shape, HostMemory::Lent(pieces))
}

impl Memory {
    fn gpu(context: &'static Context, address: u64, owned: Option<Allocation>) -> Self {
        Self::Gpu(GpuMemory { context, address, _owned: owned, uses: Mutex::default() })
    }
}

/// The bytes in a dense tensor. Empty axes count as 1 towards the limit, so that no product of
/// some of a tensor's dimensions can overflow.
fn size_of(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    match bound {
        Some(bytes) if isize::try_from(bytes).is_ok() => {
            Ok(if shape.contains(&0) { 0 } else { bytes })
        }
        _ => Err(Error::tensor(format!("a {dtype} {shape:?} tensor is larger than any memory"))),
    }
}

pub(crate) fn zeroed<T: Element>(count: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(count).map_err(|()| no_room(count * T::DTYPE.size()))
}

/// Fails unless the host could allocate so much now. It goes before work that makes too many
/// allocations to check each, since one that failed would abort the process.
pub(crate) fn ensure_room(bytes: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(bytes).map_err(|_| no_room(bytes))?;
    // The compiler may remove an allocation that nothing uses.
    hint::black_box(trial);
    Ok(())
}

fn no_room(bytes: usize) -> Error {
    Error::device(format!("the host could not allocate {bytes} bytes"))
}
