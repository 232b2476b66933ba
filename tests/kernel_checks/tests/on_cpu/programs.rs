//! A whole block's program: the order of its steps, their waits, and the workspace that they share.

use std::collections::BTreeMap;

use nibble_moe_codegen::{
    Arch, CallAddresses, Kernel, Plan, Request, Shape, Spec, Strided, Target,
    spec::{Block, Part, Role},
};
use nibble_moe_runtime::{Device, Module, Tensor, module::under};
use nibble_moe_tools::verify::{Batch, Kind, synthetic_tensors};

use crate::{
    compile::host_source,
    declared,
    layer::{pack, run},
    memory::{Access, Memory, POISON},
    sizes,
    values::{bytes_of, widen},
};

type Tensors = BTreeMap<String, Tensor>;

/// Seeded routers have the block's precision, and so one term.
fn own_tensors(part: &Part, tensors: &Tensors) -> Tensors {
    if part.role != Some(Role::Router) {
        return under(part.role.unwrap(), tensors);
    }
    let given = [Block::ROUTER_WEIGHT, Block::SHARED_GATE_WEIGHT].map(|name| tensors.get(name));
    let mut bytes = Vec::from_iter(given.into_iter().flatten().flat_map(bytes_of));
    let sizes = [part.shape.intermediate(), part.shape.hidden()];
    bytes.resize(2 * sizes[0] * sizes[1], 0);
    let weight = Tensor::from_bytes(part.definition.precision.dtype(), &sizes, bytes).unwrap();
    let one = Tensor::from_slice(&[], &[1.0f32]).unwrap();
    Tensors::from([("weight".into(), weight), ("global_scale".into(), one)])
}

/// Runs a block in turn, side by side, and with each group of kernels backwards. All give the same
/// bits, and those are the CPU device's result. Returns the names of the kernels side by side.
fn check(spec: &Spec, shape: &Shape, tokens: usize) -> Vec<String> {
    let tensors = synthetic_tensors(spec, shape, Kind::Varied, 1).unwrap();
    let target =
        Target { sm_count: if tokens <= 4 { 32 } else { 4 }, ..Target::reference(Arch::Sm90a) };
    let plan = Plan::new(spec, shape, target, tokens, &[]).unwrap();
    let mut weights = Memory::default();
    let packed = Vec::from_iter(plan.planner().parts.iter().map(|part| {
        let own = pack(&part.definition.clone().into(), &part.shape, &own_tensors(part, &tensors));
        weights.add(&own, 256, Access::Read)
    }));
    weights.freeze();
    let x = Batch::for_layer(spec, shape, Kind::Varied, tokens, 2).input(spec.input_dtype());
    let (dtype, stride) = (spec.output_dtype(), shape.hidden() as u64);

    let call = |in_turn: bool, backwards: bool| {
        let mut memory = weights.clone();
        let output = vec![POISON; tokens * shape.hidden() * dtype.size()];
        let call = CallAddresses {
            tokens: tokens as u32,
            packed: &packed,
            workspace: memory.add(&vec![POISON; plan.workspace_bytes(tokens)], 256, Access::Write),
            input: Strided { address: memory.add(&bytes_of(&x), 16, Access::Read), stride },
            output: Strided { address: memory.add(&output, 16, Access::Write), stride },
            ..CallAddresses::default()
        };
        let program = plan.program_for(call.tokens, Request { in_turn, ..Request::default() });
        let mut launches = Vec::from_iter(plan.launches(&plan.programs()[program], &call));
        let mut kernels = plan.kernels().to_vec();
        if backwards {
            launches
                .chunk_by_mut(|_, next| kernels[next.kernel].runs_beside)
                .for_each(<[_]>::reverse);
        }
        if in_turn || backwards {
            kernels.iter_mut().for_each(|it| *it = Kernel { waits: false, ..it.clone() });
        }
        let names = run(&mut memory, &kernels, launches, 1, &host_source).unwrap();
        (memory.read(call.output.address).to_vec(), names)
    };
    let (output, names) = call(false, false);
    assert!(output == call(true, false).0, "in turn: {names:?}");
    assert!(output == call(false, true).0, "backwards: {names:?}");

    let module = Module::builder(spec.clone(), shape).tensors(tensors).build(&Device::cpu());
    let expected = widen(&bytes_of(&module.unwrap().call(&x).run().unwrap()), dtype);
    let rows = expected.chunks(shape.hidden()).zip(output.chunks(shape.hidden() * dtype.size()));
    for (expected, got) in rows {
        let error: f32 = expected.iter().zip(widen(got, dtype)).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(error <= 1e-4 * expected.iter().map(|it| it * it).sum::<f32>(), "{names:?}");
    }
    names
}

fn block(experts: &str, around: &str) -> Spec {
    let experts =
        format!("weights: MxInt4 as Bf16, epilogue: SwiGlu, routing: Renormalize, {experts}");
    declared(&format!("layer E {{ {experts} }} pub block Tested {{ experts: E, {around} }}"))
}

#[test]
fn the_shared_expert_runs_beside_other_steps_and_joins_the_last_sum() {
    let spec = block("", "shared: { weights: Bf16, epilogue: SwiGlu, gate: Sigmoid }");
    for (tokens, hidden, shared) in [(1, 96, 48), (3, 224, 208)] {
        let shape = sizes([hidden, 32, 6, 2]).shared(shared).build().unwrap();
        let names = check(&spec, &shape, tokens);
        let paired = Vec::from_iter(names.iter().map(|name| name.contains("_with_")));
        assert_eq!(paired, [true, true, false, false], "{names:?}");
    }
    let shape = sizes([96, 32, 6, 2]).shared(48).build().unwrap();
    for tokens in [11, 70] {
        let names = check(&spec, &shape, tokens);
        let beside = Vec::from_iter(names.iter().map(|name| name.ends_with("_beside")));
        assert!(beside.ends_with(&[false, false, true, false, true, false]), "{names:?}");
        assert!(names[names.len() - 1].starts_with("nibble_sum"), "{names:?}");
    }
}

#[test]
fn whichever_part_ends_the_routed_path_adds_to_the_shared_result() {
    let (shared, norm) =
        ("shared: { weights: Bf16, epilogue: Relu2, scale: 0.3 }", "Rms { epsilon: 1e-5 }");
    let shape = sizes([64, 32, 4, 2]).latent(32).shared(32).build().unwrap();
    for (experts, around) in [
        ("output: F32", format!("{shared}, latent: {{ weights: Bf16 }}")),
        (
            "",
            format!(
                "{shared}, shared_norm: {norm}, post_experts_norm: {norm}, output_norm: {norm}"
            ),
        ),
        (&format!("result_norm: {norm}"), shared.into()),
    ] {
        for tokens in [1, 6] {
            check(&block(experts, &around), &shape, tokens);
        }
    }
}

#[test]
fn a_shared_expert_quantizes_both_of_its_inputs() {
    let shape = sizes([224, 32, 4, 2]).shared(208).build().unwrap();
    for (activations, tokens) in [("Fp8 { per: Row }", 3), ("Fp8 { per: Row }", 9), ("NvFp4", 9)] {
        let shared =
            format!("shared: {{ weights: Fp8, epilogue: SwiGlu, activations: {activations} }}");
        let names = check(&block("activations: Fp8", &shared), &shape, tokens);
        let between_gemms =
            |name: &&String| name.contains("quantize_panels") || name.contains("fp8_intermediate");
        let own_kernels = names.iter().filter(between_gemms).count();
        assert_eq!(own_kernels, if tokens > 4 { 2 } else { 0 }, "{names:?}");
    }
}
