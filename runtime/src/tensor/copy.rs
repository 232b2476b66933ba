//! Reading, writing and moving a tensor's contents.

use std::{mem, ptr, slice};

use bytes::{Bytes, BytesMut};
use nibble_moe_codegen::DType;
use smallvec::smallvec;

use super::{Element, HostMemory, Memory, Pieces, Tensor, ensure_room, order, zeroed};
use crate::{
    Error, Result,
    cuda::{Rows, Transfer, Way},
    device::Device,
    lock,
};

/// How much of a computed tensor is in host memory at a time, on its way to a GPU.
const BATCH_BYTES: usize = 64 << 20;

impl Tensor {
    /// A dense copy on `device`, with memory of its own. Waits for queued work on a GPU.
    pub fn to(&self, device: &Device) -> Result<Self> {
        if !device.is_cuda() {
            let is_own = matches!(self.host_memory(), Some(HostMemory::Own(_)));
            let own = if is_own { self.bytes() } else { self.dense_copy() }?;
            return Self::on_host(self.dtype, &self.shape, HostMemory::Own(own));
        }
        let mut copy = Self::allocate(device, self.dtype, &self.shape)?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    /// Its elements, row after row. Waits for queued work on a GPU. 8-bit floats read as `u8`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype && !(T::DTYPE == DType::U8 && self.dtype.size() == 1) {
            return Err(Error::tensor(format!(
                "a {} tensor cannot be read as {}; ask for its own type",
                self.describe(),
                T::DTYPE
            )));
        }
        let mut values = zeroed(self.shape.iter().product())?;
        self.read(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Overwrites it in place with a tensor of the same type and shape, on any device. Waits for
    /// queued work on a GPU first, and is complete when it returns. Graphs see the new contents.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        if (self.dtype, self.shape()) != (source.dtype, source.shape()) {
            return Err(Error::tensor(format!(
                "a {} tensor cannot be copied into a {} one; type and shape must agree",
                source.describe(),
                self.describe()
            )));
        }
        let Some(memory) = self.gpu() else {
            self.host_memory().map_or(Ok(()), |it| it.pieces().check())?;
            self.write_host(&source.bytes()?);
            return Ok(());
        };
        let out_of_reach =
            source.gpu().is_some() && (source.device() != self.device() || source.overlaps(self));
        let source = if out_of_reach { source.to(&Device::cpu())? } else { source.clone() };
        let _no_launch = order::reserve(smallvec![(&*self, true), (&source, false)]);
        // SAFETY: the extent is this tensor's, has the source's shape, and lies apart from it.
        Transfer::run(&memory.context.enter()?, |by| unsafe { source.send(by, self.extent()) })
    }

    /// Copies it to device memory, as part of a transfer.
    ///
    /// # Safety
    /// It is on the host or the transfer's GPU. `to` is writable memory there, with this tensor's
    /// row count and width, that lies apart from it. Both outlive the transfer.
    pub(crate) unsafe fn send(&self, transfer: &Transfer<'_>, to: Rows) -> Result<()> {
        if self.gpu().is_some() {
            // SAFETY: by the caller's terms.
            return unsafe { transfer.copy(Way::Within, to, self.extent()) };
        }
        let pieces =
            if to.is_dense() { self.dense_pieces()? } else { Pieces::of(vec![self.bytes()?]) };
        let per_batch = (BATCH_BYTES / pieces.size.max(1)).max(1);
        (0..pieces.count).step_by(per_batch).try_for_each(|first| {
            let mut batch = vec![Bytes::new(); per_batch.min(pieces.count - first)];
            if pieces.check.is_some() {
                ensure_room(batch.len() * pieces.size)?;
            }
            pieces.deal(first, &mut batch, |piece, place| *place = piece)?;
            let queued = batch.iter().zip(first..).try_for_each(|(piece, index)| {
                let address = to.address + (index * pieces.size) as u64;
                let part = if to.is_dense() { Rows::contiguous(address, pieces.size) } else { to };
                // SAFETY: the parts add up to `to`, and the batch lives until the wait below.
                unsafe { transfer.copy(Way::ToGpu, part, part.dense_at(piece.as_ptr() as u64)) }
            });
            queued.and(transfer.wait())
        })
    }

    /// As it is now. Computing a piece waits for other threads, so no lock is held meanwhile.
    fn host_memory(&self) -> Option<HostMemory> {
        let Memory::Host(memory) = &*self.memory else { return None };
        Some(lock(memory).clone())
    }

    /// Its present contents. Host memory that is dense already is shared rather than copied.
    pub(super) fn dense_pieces(&self) -> Result<Pieces> {
        let rows = self.extent();
        let is_dense = rows.is_dense() && rows.bytes() > 0;
        match self.host_memory().filter(|_| is_dense).map(HostMemory::pieces) {
            Some(pieces) => pieces.check().map(|()| pieces.under(rows)),
            None => Ok(Pieces::of(vec![self.dense_copy()?])),
        }
    }

    /// Its present contents, dense and in one piece.
    #[doc(hidden)]
    pub fn bytes(&self) -> Result<Bytes> {
        let pieces = self.dense_pieces()?;
        if pieces.count == 1 { Ok((pieces.get)(0)) } else { self.dense_copy() }
    }

    fn dense_copy(&self) -> Result<Bytes> {
        let mut dense = zeroed(self.byte_count())?;
        self.read(&mut dense).map(|()| dense.into())
    }

    fn read(&self, dense: &mut [u8]) -> Result<()> {
        let rows = self.extent();
        if rows.bytes() == 0 {
            return Ok(());
        }
        let start = |row| rows.address as usize + row * rows.pitch;
        match &*self.memory {
            Memory::Host(memory) => {
                let pieces = lock(memory).clone().pieces().under(rows);
                pieces.check()?;
                let mut shares = Vec::from_iter(dense.chunks_mut(rows.bytes() / pieces.count));
                pieces.deal(0, &mut shares, |piece, share| {
                    for (to, from) in share.chunks_mut(rows.width).zip(piece.chunks(rows.pitch)) {
                        to.copy_from_slice(&from[..to.len()]);
                    }
                })?;
            }
            Memory::BorrowedHost(_) => {
                for (row, to) in dense.chunks_exact_mut(rows.width).enumerate() {
                    // SAFETY: by the terms of `from_raw`, the row is readable and left alone.
                    to.copy_from_slice(unsafe { slice::from_raw_parts(start(row) as _, to.len()) });
                }
            }
            Memory::Gpu(memory) => {
                let (_no_launch, to) =
                    (lock(&memory.uses), rows.dense_at(dense.as_mut_ptr() as u64));
                // SAFETY: the rows are this tensor's, and `dense` is borrowed until the end.
                Transfer::run(&memory.context.enter()?, |by| unsafe {
                    by.copy(Way::FromGpu, to, rows)
                })?;
            }
        }
        Ok(())
    }

    /// Overwrites a host tensor with dense rows.
    pub(crate) fn write_host(&self, dense: &[u8]) {
        let rows = self.extent();
        assert_eq!(dense.len(), rows.bytes(), "the shapes were compared");
        if dense.is_empty() {
            return;
        }
        let starts = (0..rows.count).map(|row| rows.address as usize + row * rows.pitch);
        let writes = starts.zip(dense.chunks_exact(rows.width));
        match &*self.memory {
            Memory::Host(memory) => {
                let mut memory = lock(memory);
                let mut whole = BytesMut::from(match &mut *memory {
                    HostMemory::Own(bytes) => mem::take(bytes),
                    HostMemory::Lent(it) => {
                        Vec::from_iter((0..it.count).map(&*it.get)).concat().into()
                    }
                });
                writes.for_each(|(start, row)| whole[start..][..row.len()].copy_from_slice(row));
                *memory = HostMemory::Own(whole.freeze());
            }
            Memory::BorrowedHost(_) => {
                for (start, row) in writes {
                    // SAFETY: by the terms of `from_raw`, the row is writable and left alone.
                    unsafe { ptr::copy(row.as_ptr(), start as *mut u8, row.len()) };
                }
            }
            Memory::Gpu(_) => unreachable!("the devices were compared"),
        }
    }
}
