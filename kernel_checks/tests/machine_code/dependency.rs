//! What a kernel must not do before it has waited for the one before it.

use std::collections::BTreeSet;

use crate::listing::{Instruction, Listing};

/// The instructions that write global memory and that some path reaches with no wait.
pub fn early_writes(listing: &Listing) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    listing.follow_paths(false, |instruction, has_waited| {
        *has_waited |= instruction.operation() == "ACQBULK" && !instruction.is_guarded;
        if !*has_waited && writes_global_memory(instruction) {
            found.insert(instruction.text.clone());
        }
    });
    found
}

fn writes_global_memory(instruction: &Instruction) -> bool {
    match instruction.operation() {
        // A bulk copy names the space of its target first.
        "UBLKCP" | "UBLKRED" => instruction.parts[1] == "G",
        operation => ["ATOM", "ATOMG", "RED", "REDG", "ST", "STG", "UTMASTG"].contains(&operation),
    }
}

/// The read-only loads that the compiler chose to make. Any of them may move ahead of a wait, and
/// SASS does not say what a load reads, so only those that the source spells out are allowed. The
/// tests on the CPU show that those read nothing that the previous kernel writes.
pub fn implicit_read_only_loads(ptx: &str) -> Vec<String> {
    let mut is_spelled_out = false;
    let implicit = ptx.lines().map(str::trim).filter(|&line| {
        is_spelled_out =
            (is_spelled_out || line == "// begin inline asm") && line != "// end inline asm";
        !is_spelled_out && (line.contains("ld.global.nc") || line.contains("ldu.global"))
    });
    implicit.map(String::from).collect()
}
