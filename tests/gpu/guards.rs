//! Launches with NaN all around: in the workspace, in the output and beside every row.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use nibble_moe::{Call, DType, Device, Stream, Tensor, Workspace};

use crate::Outcome;
use crate::values::bytes_of;

/// Every float type reads this byte, repeated, as NaN.
const POISON: u8 = 0xFF;
/// Guard columns on each side of a row, and guard rows before the first and after the last.
const GUARD: usize = 8;
const WORKSPACE_GUARD_BYTES: usize = 1 << 16;
const HANG: Duration = Duration::from_secs(15);

/// A stream, and a workspace to start each launch from.
pub struct Guards {
    stream: Stream,
    poisoned_workspace: Tensor,
}

impl Guards {
    pub fn new(device: &Device, workspace_bytes: usize) -> Outcome<Self> {
        let bytes = workspace_bytes + 2 * WORKSPACE_GUARD_BYTES;
        let poisoned_workspace = poisoned(device, DType::U8, &[bytes])?;
        Ok(Self { stream: device.stream()?, poisoned_workspace })
    }

    /// A call's output, if it wrote nothing outside that and the `used` bytes of its workspace.
    pub fn launch<T>(
        &self,
        call: Call<'_, T>,
        dtype: DType,
        shape: &[usize],
        used: usize,
    ) -> Outcome<Tensor> {
        let (device, tokens, width) = (&self.stream.device(), shape[0], shape[shape.len() - 1]);
        // An unsummed output has no room between its rows.
        let side = if shape.len() == 2 { GUARD } else { 0 };
        let rows = tokens + 2 * GUARD;
        let framed = [&[rows], &shape[1..shape.len() - 1], &[width + 2 * side]].concat();
        let frame = poisoned(device, dtype, &framed)?;
        let mut output = frame.rows(GUARD..GUARD + tokens)?.columns(side..side + width)?;
        let scratch = self.poisoned_workspace.to(device)?;
        let (start, end) = (WORKSPACE_GUARD_BYTES, WORKSPACE_GUARD_BYTES + used);
        let mut workspace = Workspace::from_tensor(scratch.rows(start..end)?)?;
        call.launch(&mut output, &mut workspace, &self.stream)?;
        finish(&self.stream)?;

        for (place, guard) in [
            ("left of the output", frame.columns(0..side)?),
            ("right of the output", frame.columns(side + width..width + 2 * side)?),
            ("before the first token", frame.rows(0..GUARD)?),
            ("past the last token", frame.rows(GUARD + tokens..rows)?),
            ("before the workspace", scratch.rows(0..start)?),
            ("past the workspace", scratch.rows(end..end + WORKSPACE_GUARD_BYTES)?),
        ] {
            Self::untouched(place, &guard)?;
        }
        Ok(output)
    }

    pub fn untouched(place: &str, guard: &Tensor) -> Outcome {
        let is_whole = bytes_of(guard).iter().all(|&byte| byte == POISON);
        if is_whole { Ok(()) } else { Err(format!("the launch wrote {place}").into()) }
    }
}

/// A copy of a matrix with NaN all around its rows.
pub fn strided(device: &Device, dense: &Tensor) -> Outcome<Tensor> {
    framed(device, dense, GUARD)
}

/// A dense copy of a matrix, with NaN before and after it.
pub fn between_guards(device: &Device, dense: &Tensor) -> Outcome<Tensor> {
    framed(device, dense, 0)
}

fn framed(device: &Device, dense: &Tensor, side: usize) -> Outcome<Tensor> {
    let (rows, width) = (dense.shape()[0], dense.shape()[1]);
    let frame = poisoned(device, dense.dtype(), &[rows + 2 * GUARD, width + 3 * side])?;
    let mut view = frame.rows(GUARD..GUARD + rows)?.columns(side..side + width)?;
    view.copy_from(dense)?;
    Ok(view)
}

pub fn poisoned(device: &Device, dtype: DType, shape: &[usize]) -> Outcome<Tensor> {
    let bytes = vec![POISON; shape.iter().product::<usize>() * dtype.size()];
    Ok(Tensor::from_bytes(dtype, shape, bytes)?.to(device)?)
}

/// Waits for a stream, and ends the process if a kernel hangs.
pub fn finish(stream: &Stream) -> Outcome {
    let (_waiting, done) = mpsc::channel::<()>();
    thread::spawn(move || {
        if done.recv_timeout(HANG) == Err(RecvTimeoutError::Timeout) {
            eprintln!("a kernel has not finished after {HANG:?}");
            process::abort();
        }
    });
    Ok(stream.synchronize()?)
}
