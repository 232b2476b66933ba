//! A GEMM's knobs as a tuning file spells them, which is as the fields of a declared `Tile`.

use nibble_moe_codegen::spec::{Knobs, Scheduler};

const SCHEDULERS: [Scheduler; 3] = [Scheduler::Persistent, Scheduler::PerTile, Scheduler::PerSlot];

fn name_of(scheduler: Scheduler) -> &'static str {
    match scheduler {
        Scheduler::Persistent => "Persistent",
        Scheduler::PerTile => "PerTile",
        Scheduler::PerSlot => "PerSlot",
    }
}

fn sizes(knobs: &mut Knobs) -> [(&'static str, &mut Option<u32>); 6] {
    let Knobs { tile_rows, tile_tokens, tile_k, stages, warps, split_k, scheduler: _ } = knobs;
    [
        ("tile_rows", tile_rows),
        ("tile_tokens", tile_tokens),
        ("tile_k", tile_k),
        ("stages", stages),
        ("warps", warps),
        ("split_k", split_k),
    ]
}

pub(super) fn text(mut knobs: Knobs) -> String {
    let scheduler = knobs.scheduler.map(|scheduler| format!("scheduler: {}", name_of(scheduler)));
    let sizes = sizes(&mut knobs).map(|(name, size)| size.map(|size| format!("{name}: {size}")));
    [scheduler].into_iter().chain(sizes).flatten().collect::<Vec<_>>().join(", ")
}

pub(super) fn parse(text: &str) -> Result<Knobs, String> {
    let mut knobs = Knobs::default();
    for field in text.split(',').map(str::trim).filter(|field| !field.is_empty()) {
        let unknown = || format!("this release does not understand `{field}`");
        let (name, value) = field.split_once(':').ok_or_else(unknown)?;
        let (name, value) = (name.trim(), value.trim());
        let repeated = if name == "scheduler" {
            let scheduler = SCHEDULERS.into_iter().find(|&known| name_of(known) == value);
            knobs.scheduler.replace(scheduler.ok_or_else(unknown)?).is_some()
        } else {
            let size = sizes(&mut knobs).into_iter().find(|(known, _)| *known == name);
            let value = value.parse::<std::num::NonZeroU16>().map_err(|_| unknown())?;
            size.ok_or_else(unknown)?.1.replace(value.get().into()).is_some()
        };
        if repeated {
            return Err(format!("`{name}` is given twice"));
        }
    }
    Ok(knobs)
}
