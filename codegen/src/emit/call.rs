//! What the kernels of a call share, which is their dependency waits, and the sort and the sum.

use super::{
    entry::{Entry, Source},
    layer::Emitter,
    writer::Writer,
};
use crate::{Kernel, Target, program::Gate, spec::Trigger};

pub(crate) const SORT_THREADS: u32 = 1024;
pub(crate) const SUM_THREADS: u32 = 128;

pub(super) fn fp8_suffix(is_fp8: bool) -> &'static str {
    if is_fp8 { "_fp8" } else { "" }
}

/// Emits one step's kernel.
pub(crate) struct CallEmitter<'a> {
    pub layer: &'a Emitter<'a>,
    pub target: Target,
    pub gates: &'a [Gate],
    /// Whether the step needs nothing of the previous kernel, and so waits only as it ends.
    pub runs_beside: bool,
    /// Whether a call may add to its output, which slows compiling.
    pub may_accumulate: bool,
    /// Whether the step takes each row of the first GEMM's input for a token.
    pub takes_input_rows: bool,
}

impl CallEmitter<'_> {
    pub fn sort(&self, is_fp8: bool) -> Kernel {
        let mut entry =
            Entry::new("route/sort.cuh", "sort", "sorts the slots by expert", SORT_THREADS);
        entry.name += fp8_suffix(is_fp8);
        self.kernel(entry, |out| out.constant("bool", "PASSES_ON_FP8_SCALES", is_fp8))
    }

    pub fn sum(&self) -> Kernel {
        let entry = Entry::new("route/sum.cuh", "sum", "adds up each token's experts", SUM_THREADS);
        // It is over before a launch could follow its wait. `program/waits.rs` says why that is safe.
        self.kernel(Entry { prologue: self.early_trigger(), ..entry }, |_| ())
    }

    /// What lets the next kernel start before this one has waited.
    fn early_trigger(&self) -> &'static str {
        let is_wanted = self.layer.definition.pdl().trigger == Trigger::AfterWait;
        if is_wanted && self.target.facts().has_pdl { "let_next_kernel_start();" } else { "" }
    }

    /// The parameter of a kernel that reads weights, as a template of this configuration.
    pub(super) fn call_with_weights(&self, config: &str) -> String {
        let call = if self.layer.definition.borrows_weights() { "BorrowingCall" } else { "Call" };
        format!("{call}<{config}<Config>>")
    }

    pub(super) fn kernel(&self, entry: Entry, members: impl FnOnce(&mut Writer)) -> Kernel {
        self.source(entry, members).kernel
    }

    pub(super) fn source(&self, entry: Entry, members: impl FnOnce(&mut Writer)) -> Source {
        let (definition, arch) = (self.layer.definition, self.target.arch);
        let has_pdl = self.target.facts().has_pdl;
        let wait = match definition.pdl().trigger {
            Trigger::AfterWait => " wait_for_previous_kernel(); let_next_kernel_start(); ",
            Trigger::AtEnd => " wait_for_previous_kernel(); ",
        };
        let runs_beside = has_pdl && self.runs_beside;
        let entry = match runs_beside {
            true => Entry {
                name: entry.name + "_beside",
                prologue: self.early_trigger(),
                epilogue: "// Whatever waits for this kernel has then waited for the previous one too.\n\
                           if (blockIdx.x == 0 && threadIdx.x == 0) wait_for_previous_kernel();",
                ..entry
            },
            false => entry,
        };
        let source = entry.source(Some(&self.layer.header), |out| {
            out.constant("bool", "MAY_ACCUMULATE", self.may_accumulate);
            if definition.has_input_scales_per_expert() && self.takes_input_rows {
                out.lines("// Each slot has an input row of its own, so here it is a token with one expert.");
                out.constant("u32", "TOP_K", 1);
            } else {
                out.constant("u32", "TOP_K", self.layer.problem.top_k);
            }
            members(out);
            if has_pdl {
                out.include("ptx/sync.cuh");
            } else {
                out.lines(format_args!(
                    "\n// On {arch} a kernel starts only when the previous one has finished."
                ));
            }
            for Gate { phase, waits, reason } in self.gates {
                if has_pdl {
                    out.lines(format_args!("\n// {reason}"));
                }
                let body = if has_pdl && *waits { wait } else { "" };
                out.lines(format_args!("static DEVICE void before_{phase}() {{{body}}}"));
            }
        });
        Source { kernel: Kernel { waits: has_pdl, runs_beside, ..source.kernel }, ..source }
    }
}
