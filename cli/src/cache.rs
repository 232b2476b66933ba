//! `nibble-moe cache`

use std::{collections::BTreeMap, io::Write};

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use nibble_moe_runtime::setup::{CacheEntry, CacheFolder};

pub(crate) const NOWHERE: &str =
    "there is no home folder to cache kernels in; set NIBBLE_MOE_CACHE to a folder";

/// List or clear the cache of compiled kernels.
#[derive(clap::Args)]
pub(crate) struct Cache {
    /// What to do.
    #[arg(default_value = "list")]
    action: Action,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Show where it is, and what it holds for each architecture.
    List,
    /// Remove every kernel, and nothing else that the folder holds.
    Clear,
}

impl Cache {
    pub fn execute(self, out: &mut impl Write) -> Result<()> {
        let folder = CacheFolder::from_environment().context(NOWHERE)?;
        match self.action {
            Action::List => list(&folder, out),
            Action::Clear => {
                let path = folder.path.display();
                let removed =
                    folder.shrink_to(0).with_context(|| format!("cannot clear {path}"))?;
                Ok(writeln!(out, "removed {} from {path}", total(&removed))?)
            }
        }
    }
}

pub(crate) fn list(folder: &CacheFolder, out: &mut impl Write) -> Result<()> {
    let (entries, limit) = (folder.entries(), HumanBytes(folder.limit_bytes));
    writeln!(
        out,
        "cache: {} holds {}, of at most {limit}",
        folder.path.display(),
        total(&entries)
    )?;
    let mut machines = BTreeMap::<_, Vec<_>>::new();
    for entry in entries {
        machines.entry(entry.machine.clone()).or_default().push(entry);
    }
    for (machine, entries) in machines {
        writeln!(out, "  {machine}: {}", total(&entries))?;
    }
    if let Err(exposed) = folder.check(&folder.path) {
        writeln!(out, "  {exposed}")?;
    }
    Ok(())
}

fn total(entries: &[CacheEntry]) -> String {
    let bytes = HumanBytes(entries.iter().map(|entry| entry.bytes).sum());
    let plural = if entries.len() == 1 { "" } else { "s" };
    format!("{} kernel{plural} ({bytes})", entries.len())
}
