//! Checkpoints run with quantized activations.

use libtest_mimic::Trial;
use nibble_moe::{Activations, Device, Tensor, Weights};

use crate::{
    Outcome, build,
    fixture::{Fixture, floats, relative_error},
};

/// Each folder with an expected output in that mode.
const QUANTIZED: [(&str, Activations); 6] = [
    ("ct_nvfp4_glm5", Activations::NvFp4),
    ("modelopt_nvfp4_nemotron_h", Activations::NvFp4),
    ("modelopt_nvfp4_qwen3", Activations::NvFp4),
    ("modelopt_nvfp4_split_scales_mixtral", Activations::NvFp4),
    ("mxfp4_deepseek_v4", Activations::MxFp8),
    ("mxfp4_gpt_oss", Activations::MxFp8),
];

pub fn trials(gpu: &nibble_moe::Result<Device>, no_gpu: bool) -> Vec<Trial> {
    let mut trials = vec![
        Trial::test("cpu::activations::uncalibrated", uncalibrated_checkpoints_are_refused),
        Trial::test("cpu::activations::ranks", input_scales_per_layer_and_per_expert),
    ];
    for (folder, mode) in QUANTIZED {
        for (group, device, absent) in
            [("cpu", Ok(Device::cpu()), false), ("gpu", gpu.clone(), no_gpu)]
        {
            let test =
                move || matches_the_model(&Fixture::open(folder, "expected", 1)?, mode, &device?);
            let name = format!("{group}::activations::{folder}");
            trials.push(Trial::test(name, test).with_ignored_flag(absent));
        }
    }
    trials
}

fn matches_the_model(fixture: &Fixture, mode: Activations, device: &Device) -> Outcome {
    let weights = fixture.checkpoint.clone().activations(mode).block(&fixture.prefix)?;
    let declaration = weights.declaration().ok_or("nothing was inferred")?;
    assert_eq!(nibble_moe::parse(declaration)?.layers(), [weights.spec()]);
    let x = fixture.input(&weights)?.to(device)?;
    let mut routed = Tensor::zeros(device, x.dtype(), x.shape())?;
    build(&weights, x.shape()[0], device)?.call(&x).record_routed(&mut routed).run()?;

    let name = if mode == Activations::NvFp4 { "routed_output_w4a4" } else { "routed_output_w4a8" };
    let routed = floats(&routed)?;
    let [quantized, plain] = [name, "routed_output"]
        .map(|name| fixture.values(name).map(|expected| relative_error(&routed, &expected)));
    let (quantized, plain) = (quantized?, plain?);
    assert!(quantized < 0.04 && quantized < plain, "{quantized} from `{name}`, {plain} from plain");
    Ok(())
}

fn uncalibrated_checkpoints_are_refused() -> Outcome {
    for (folder, reason) in [
        ("modelopt_w4a16_mixed_qwen35", "experts.0.gate_proj.input_scale`"),
        ("ct_nvfp4a16_mtp_qwen35", "experts.0.gate_proj.input_global_scale`"),
        ("mxfp4_gpt_oss", "only NVFP4 weights"),
        ("fp8_block_deepseek_v3", "only NVFP4 weights"),
    ] {
        let Fixture { checkpoint, prefix, .. } = Fixture::open(folder, "expected", 1)?;
        let refusal =
            checkpoint.clone().activations(Activations::NvFp4).block(&prefix).unwrap_err();
        assert!(refusal.to_string().contains(reason), "{refusal}");
        checkpoint.activations(Activations::MxFp8).block(&prefix)?;
    }
    Ok(())
}

/// Every rank has the layer's scale, which is the widest of the experts' own.
fn input_scales_per_layer_and_per_expert() -> Outcome {
    let scales = |weights: Weights| {
        let found = weights.tensors().find(|(name, _)| name == "down.input_scale");
        found.expect("it has input scales").1.to_vec::<f32>()
    };
    for (folder, widest) in
        [("modelopt_nvfp4_nemotron_h", f32::max as fn(_, _) -> _), ("ct_nvfp4_glm5", f32::min)]
    {
        let Fixture { checkpoint, prefix, .. } = Fixture::open(folder, "expected", 1)?;
        let checkpoint = checkpoint.activations(Activations::NvFp4);
        let inferred = checkpoint.routed_experts(&prefix)?.declaration().map(String::from);
        let text = inferred.ok_or("nothing was inferred")?;
        let text =
            text.replace("activations: NvFp4", "activations: NvFp4 { input_scale: PerExpert }");
        let per_expert =
            checkpoint.clone().declaration(nibble_moe::parse(&text)?.layers()[0].clone());

        let all = scales(per_expert.routed_experts(&prefix)?)?;
        // ModelOpt's own export gives all experts one scale.
        assert_eq!(all.iter().all(|&scale| scale == all[0]), folder.starts_with("modelopt"));
        let mut joined = Vec::new();
        for rank in 0..3 {
            let own = scales(checkpoint.clone().expert_parallel(rank, 3).routed_experts(&prefix)?)?;
            assert_eq!(own, Vec::from_iter(all.iter().copied().reduce(widest)));
            joined.extend(scales(
                per_expert.clone().expert_parallel(rank, 3).routed_experts(&prefix)?,
            )?);
        }
        assert_eq!(joined, all);
    }
    Ok(())
}
