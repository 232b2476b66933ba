//! Hardware facts, as data.

use std::{fmt, str::FromStr};

use crate::Error;

/// A GPU architecture that kernels are generated for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// Hopper: H100 and H200.
    Sm90a,
}

pub(crate) struct Facts {
    pub name: &'static str,
    pub compute_capability: (u32, u32),
    /// Of the family's reference card, for emitting with no device at hand.
    pub sm_count: u32,
    pub shared_bytes_per_block: u32,
    pub shared_bytes_per_sm: u32,
    pub registers_per_sm: u32,
}

const ALL: [Arch; 1] = [Arch::Sm90a];

impl Arch {
    pub(crate) fn facts(self) -> &'static Facts {
        match self {
            Self::Sm90a => &Facts {
                name: "sm_90a",
                compute_capability: (9, 0),
                sm_count: 132,
                shared_bytes_per_block: 227 * 1024,
                shared_bytes_per_sm: 228 * 1024,
                registers_per_sm: 65536,
            },
        }
    }

    fn known() -> String {
        ALL.map(|arch| arch.facts().name).join(", ")
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.facts().name)
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        ALL.into_iter().find(|arch| arch.facts().name == name).ok_or_else(|| {
            Error::Arch(format!("unknown architecture `{name}`; use one of: {}", Self::known()))
        })
    }
}

/// The card that a plan is made for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    /// Its architecture.
    pub arch: Arch,
    /// Its number of streaming multiprocessors.
    pub sm_count: u32,
}

impl Target {
    /// The architecture's reference card.
    pub fn reference(arch: Arch) -> Self {
        Self { arch, sm_count: arch.facts().sm_count }
    }

    /// A real device, from what its driver reports.
    pub fn of_device(major: u32, minor: u32, sm_count: u32) -> Result<Self, Error> {
        let arch = ALL.into_iter().find(|arch| arch.facts().compute_capability == (major, minor));
        arch.map(|arch| Self { arch, sm_count }).ok_or_else(|| {
            Error::Arch(format!(
                "this GPU is sm_{major}{minor}, and kernels exist only for {}; use the CPU device",
                Arch::known()
            ))
        })
    }
}
