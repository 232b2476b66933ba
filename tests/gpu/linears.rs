//! Linears, with each type of input and output.

use nibble_moe::{Device, Linear, Shape};
use nibble_moe_codegen::spec::Definition;
use nibble_moe_tools::verify::{Batch, Kind, Oracle, synthetic_tensors};

use crate::checks::Checks;
use crate::guards::{Guards, strided};
use crate::{Outcome, Test, values::bytes_of};

const ALL: &[usize] = &[0, 1, 2, 4, 5, 9, 17, 65, 300, 1100];
const FEW: &[usize] = &[1, 3, 20];

/// A name, the fields, the input and output widths, and the token counts.
const LINEARS: &[(&str, &str, [usize; 2], &[usize])] = &[
    ("nvfp4_bias", "weights: NvFp4 as Bf16, bias: true", [528, 1000], ALL),
    ("bf16_as_a_router", "weights: Bf16 as Bf16, output: F32", [2048, 264], ALL),
    ("f16_8_rows", "weights: F16 as F16, bias: true", [80, 8], ALL),
    ("fp8_block_f16_to_f32", "weights: Fp8Block as F16, output: F32", [384, 328], FEW),
    ("w8a8", "weights: Fp8Block as Bf16, activations: Fp8 { per: 128 }", [1040, 328], ALL),
    ("ragged_49155_rows", "weights: Bf16 as Bf16", [64, 49_155], &[1, 3, 20, 300]),
    ("ragged_3_rows_to_f32", "weights: NvFp4 as F16, bias: true, output: F32", [528, 3], FEW),
    ("bf16_long_rows", "weights: Bf16 as Bf16", [7184, 392], ALL),
    ("int4_long_rows", "weights: MxInt4 as Bf16, bias: true", [4128, 1544], ALL),
    ("bf16_short_rows", "weights: Bf16 as Bf16", [272, 4104], &[3, 100, 777, 4099]),
    (
        "f16_in_a_cluster_of_8",
        "weights: F16 as F16, tiling: [Tile { tile_rows: 64, tile_tokens: 40, tile_k: 128, split_k: 2, cluster_k: 8 }]",
        [1200, 200],
        ALL,
    ),
    ("nvfp4_248320_rows", "weights: NvFp4 as Bf16", [64, 248_320], FEW),
];

pub fn tests() -> Vec<Test> {
    let test = |&(name, fields, widths, counts): &'static (&str, &str, _, _)| {
        Test::new(format!("linears::{name}"), move |device| check(device, fields, widths, counts))
    };
    LINEARS.iter().map(test).collect()
}

fn check(device: &Device, fields: &str, [input, output]: [usize; 2], counts: &[usize]) -> Outcome {
    let spec = nibble_moe::parse(&format!("pub linear Tested {{ {fields} }}"))?.layers()[0].clone();
    let (definition, shape) = (Definition::of(&spec), Shape::linear(input, output)?);
    let tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1)?;
    let mut oracle = Oracle::new(&spec, &shape, &tensors)?.on(device);
    let most = counts[counts.len() - 1];
    let builder = Linear::builder(spec.clone(), &shape).tensors(tensors);
    let linear = builder.max_tokens(most).build(device)?;
    let guards = Guards::new(device, linear.workspace_bytes())?;
    let pool = Batch::for_layer(&spec, &shape, Kind::Varied, most.min(67), 2);

    let mut checks = Checks::default();
    checks.line("T", counts.iter().rev(), |&tokens| {
        let batch = pool.resized(tokens.max(1));
        let x = strided(device, &batch.input(definition.precision.dtype()))?.rows(0..tokens)?;
        let (dtype, used) = (definition.output_dtype(), linear.workspace_bytes_for(tokens));
        let run = || guards.launch(linear.call(&x), dtype, &[tokens, output], used);
        let result = run()?;
        if tokens > 0 {
            oracle.expect(&batch).check_tensor(&result)?;
            assert!(bytes_of(&result) == bytes_of(&run()?), "a second run gave other bits");
        }
        Ok(())
    })?;
    checks.outcome()
}
