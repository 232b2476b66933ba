//! The wrapper of one width of wgmma, whose operand list differs for each.

use std::ops::Range;

use super::writer::Writer;
use crate::DType;

/// A group's slices share one `asm`, since NVRTC's time grows with the operands of each.
pub(super) fn wrapper(out: &mut Writer, width: u32, slices: u32, operands: DType) {
    let sums = width / 2;
    // FP8 has no transposed form, and so no argument for it.
    let (operand, columns, transpose) = match operands {
        DType::F8E4M3 => ("e4m3", 32, ""),
        DType::F16 => ("f16", 16, ", 0"),
        _ => ("bf16", 16, ", 0"),
    };
    let numbered = |range: Range<u32>| range.map(|i| format!("%{i}")).collect::<Vec<_>>();
    out.lines(format_args!(
        "#define WGMMA_{width} \"wgmma.mma_async.sync.aligned.m64n{width}k{columns}.f32.{operand}.{operand} \" \\\n  \"{{{}}}, \"",
        wrapped(&numbered(0..sums), 16, ", \" \\\n  \"")
    ));
    out.lines("template <bool ACCUMULATE>");
    let parameters =
        format!("float (&sums)[{sums}], const Pair (&a)[{slices}][4], const u64 (&b)[{slices}]");
    out.function(format_args!("DEVICE void wgmma({parameters})"), |out| {
        out.lines("asm volatile(");
        for slice in 0..slices {
            let a = sums + 5 * slice;
            let accumulate =
                if slice == 0 { format!("%{}", sums + 5 * slices) } else { "1".into() };
            out.lines(format_args!(
                "    WGMMA_{width} \"{{{}}}, %{}, {accumulate}, 1, 1{transpose};\\n\"",
                numbered(a..a + 4).join(", "),
                a + 4
            ));
        }
        let outputs: Vec<_> = (0..sums).step_by(4).map(|i| format!("SUMS({i})")).collect();
        let inputs: Vec<_> = (0..slices).map(|slice| format!("SLICE({slice})")).collect();
        out.lines(format_args!("    : {}", wrapped(&outputs, 10, ",\n      ")));
        out.lines(format_args!("    : {}, \"n\"(int(ACCUMULATE)));", inputs.join(", ")));
    });
}

fn wrapped(items: &[String], per_line: usize, line_break: &str) -> String {
    items.chunks(per_line).map(|line| line.join(", ")).collect::<Vec<_>>().join(line_break)
}
