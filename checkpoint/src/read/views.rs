//! A survey's matrices as the tensors that a `Spec` lists, read only when they are asked for.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use nibble_moe_spec::{DType, TensorSpec};

use super::split::Split;
use crate::{
    Error, Result,
    files::Stored,
    matrix::{Matrix, Part},
    options::Progress,
};

type Reader = Arc<dyn Fn(usize) -> Bytes + Send + Sync>;

/// A tensor under the name that a `Spec` gives it.
#[derive(Clone, derive_more::Debug)]
#[debug("`{name}`: {dtype} {shape:?}")]
pub struct TensorView {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// One, or one for each expert.
    pub pieces: usize,
    /// Gives one piece: part of a mapped file, or bytes transcoded from it there and then.
    pub read: Reader,
}

impl TensorView {
    /// `parts` come with what their tensors' names start with, and `small` tensors with their names.
    pub(super) fn of(
        listed: &TensorSpec,
        parts: &[(String, Arc<Split>)],
        small: &[(String, Stored)],
    ) -> Result<Self> {
        let (name, shape) = (listed.name(), listed.shape());
        let view = |dtype, pieces, read| Self {
            name: name.into(),
            dtype,
            shape: shape.into(),
            pieces,
            read,
        };
        if let Some((_, stored)) = small.iter().find(|(known, _)| known == name) {
            let exact = stored.float_type().filter(|&dtype| listed.accepts(dtype, shape));
            let (dtype, stored) = (exact.unwrap_or(listed.dtype()), stored.clone());
            return Ok(view(dtype, 1, Arc::new(move |_| stored.converted(dtype))));
        }
        let unknown = || {
            Error::checkpoint(format!("the declaration needs `{name}`, which no checkpoint holds"))
        };
        let found = parts.iter().find_map(|(prefix, split)| {
            let (rest, mut roles) =
                (name.strip_prefix(prefix)?, split.mlp.projections.iter().enumerate());
            roles.find_map(|(at, it)| Some((split.clone(), at, rest.strip_prefix(it.role)?)))
        });
        let (split, projection, suffix) = found.ok_or_else(unknown)?;
        let read: fn(&Matrix, &Part) -> Bytes = match suffix {
            "weight" => Matrix::weights,
            "scale" => Matrix::block_scales,
            "zero_point" => Matrix::zero_points,
            "offset" => Matrix::offsets,
            "group_index" => Matrix::group_index,
            "global_scale" if split.mlp.projections[projection].role == "gate_up." => {
                |it, _| it.global_scales(2)
            }
            "global_scale" => |it, _| it.global_scales(1),
            "bias" if split.leads || projection + 1 < split.mlp.projections.len() => Matrix::biases,
            "bias" => |it, part| vec![0; part.rows.len() * it.precision.dtype().size()].into(),
            _ => return Err(unknown()),
        };
        let pieces = split.mlp.down().len();
        let read = move |expert| {
            let (matrix, part) = split.part(projection, expert);
            read(matrix, &part)
        };
        Ok(view(listed.dtype(), pieces, Arc::new(read)))
    }

    fn piece_bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.size() / self.pieces) as u64
    }
}

/// Has each piece reported the first time that it is read.
pub(super) fn count_reads(views: &mut [TensorView], report: &Progress) {
    let total = views.iter().map(|view| view.piece_bytes() * view.pieces as u64).sum();
    report(0, total);
    // The lock is held while reporting, so that the counts never fall.
    let done = Arc::new(Mutex::new(0));
    for view in views {
        let seen: Vec<_> = (0..view.pieces).map(|_| AtomicBool::new(false)).collect();
        let (read, size, done, report) =
            (view.read.clone(), view.piece_bytes(), done.clone(), report.clone());
        view.read = Arc::new(move |piece| {
            let bytes = read(piece);
            if !seen[piece].swap(true, Ordering::Relaxed)
                && let Ok(mut done) = done.lock()
            {
                *done += size;
                report(*done, total);
            }
            bytes
        });
    }
}
