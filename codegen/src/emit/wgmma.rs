//! The wrapper of one width of wgmma, whose operand list differs for each.

use super::writer::Writer;

pub(super) fn wrapper(out: &mut Writer, width: u32) {
    let sums = width / 2;
    let registers =
        |range: std::ops::Range<u32>| range.map(|i| format!("%{i}")).collect::<Vec<_>>();
    let operands: Vec<_> =
        (0..sums).step_by(4).map(|i| format!("ACCUMULATORS(sums, {i})")).collect();
    out.lines("template <bool ACCUMULATE>");
    out.function(
        format_args!(
            "DEVICE void wgmma(float (&sums)[{sums}], const bf16x2 (&a)[4], u64 b)"
        ),
        |out| {
            out.lines(format_args!(
                "asm volatile(\"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 \"\n  \
                 \"{{{}}}, {{{}}}, %{}, %{}, 1, 1, 0;\"\n  \
                 : {}\n  \
                 : \"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b), \"n\"(int(ACCUMULATE)));",
                wrapped(&registers(0..sums), 16, ",\"\n  \""),
                registers(sums..sums + 4).join(", "),
                sums + 4,
                sums + 5,
                wrapped(&operands, 4, ",\n    "),
            ));
        },
    );
}

fn wrapped(items: &[String], per_line: usize, line_break: &str) -> String {
    items.chunks(per_line).map(|line| line.join(", ")).collect::<Vec<_>>().join(line_break)
}
