//! A module's tensors as they were declared. Packing cannot be undone, so these are what is saved
//! and copied.

use std::{iter::zip, ops::Range, sync::Mutex};

use nibble_moe::{Device, Error, Tensor};
use nibble_moe_runtime::tensor::to_host;

use crate::lock;

type Named = Vec<(String, Tensor)>;

/// Where some tensors lie.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// They are views of a checkpoint, which cost no memory to keep.
    Files,
    /// They are ours, and on the host.
    Memory,
    /// They are torch's, and only borrowed.
    Torch,
}

pub(super) struct Kept {
    /// Whether tensors that cost host memory are kept too.
    copies: bool,
    tensors: Mutex<Option<(Named, Origin)>>,
}

impl Kept {
    pub fn new(copies: bool) -> Self {
        Self { copies, tensors: Mutex::default() }
    }

    pub fn get(&self) -> Option<(Named, Origin)> {
        lock(&self.tensors).clone()
    }

    /// Keeps the tensors if `take` accepts them. On the CPU, the module shares our copy.
    pub fn set<T>(
        &self,
        tensors: Named,
        origin: Origin,
        take: impl FnOnce(Named) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut kept = lock(&self.tensors);
        let own = self.copies.then(|| on_host(&tensors)).transpose()?;
        let given = zip(&tensors, own.as_ref().unwrap_or(&tensors));
        let taken = take(Vec::from_iter(given.map(|(given, own)| {
            if given.1.device().is_cuda() { given.clone() } else { own.clone() }
        })))?;
        let views = (origin == Origin::Files).then_some((tensors, origin));
        *kept = own.map(|it| (it, Origin::Memory)).or(views);
        Ok(taken)
    }

    /// [`Self::set`] for some rows of the tensors that have an expert axis.
    pub fn set_rows(
        &self,
        rows: Range<usize>,
        new: Named,
        take: impl FnOnce(Named) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut kept = lock(&self.tensors);
        take(new.clone())?;
        let Some((old, _)) = kept.take().filter(|_| self.copies) else { return Ok(()) };
        // Copies of the module share the old ones.
        let tensors = on_host(&old)?;
        for (name, tensor) in &tensors {
            if let Some((_, part)) = new.iter().find(|it| it.0 == *name) {
                let part =
                    Tensor::from_bytes(tensor.dtype(), part.shape(), to_host(part)?.bytes())?;
                tensor.rows(rows.clone())?.copy_from(&part)?;
            }
        }
        *kept = Some((tensors, Origin::Memory));
        Ok(())
    }
}

fn on_host(tensors: &Named) -> Result<Named, Error> {
    tensors.iter().map(|(name, tensor)| Ok((name.clone(), tensor.to(&Device::cpu())?))).collect()
}
