//! What a caller asks for.

use std::{ops::Range, sync::Arc};

use nibble_moe_dsl::{Family, Spec};
use nibble_moe_spec::{Activations, Definition, Format, Precision, Role, Shape};

use crate::{Error, Result};

/// What to read under a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Block,
    /// A block's routed experts, as a layer.
    Experts,
    Linear,
}

#[derive(Clone, Default)]
pub struct Options {
    pub shard: Shard,
    /// Tried before the built-in ones.
    pub families: Vec<Family>,
    /// In place of the family's.
    pub declaration: Option<Spec>,
    /// In place of the declaration's, or of BF16.
    pub activations: Option<Activations>,
    /// Roles, with names in place of the family's.
    pub names: Vec<(String, String)>,
    /// In place of the configuration's.
    pub sizes: Option<Shape>,
    /// Whether the host can serve a block that chooses experts by token id.
    pub by_token_id: bool,
    /// What the routed experts are rounded into as they are read.
    pub quantize: Option<Quantize>,
    pub progress: Option<Progress>,
    pub host: Host,
}

/// What a host that runs a model of its own has decided. Each beats the family and the
/// configuration.
#[derive(Debug, Clone, Default)]
pub struct Host {
    pub precision: Option<Precision>,
    pub top_k: Option<usize>,
    /// The routed experts', in the language. With it, they need no family.
    pub epilogue: Option<String>,
    /// In the language, or none for a layer whose calls bring their experts. With either, the
    /// host answers for the settings that the family would refuse.
    pub routing: Option<Option<String>>,
    /// Whether it runs a block's shared expert itself.
    pub keeps_shared: bool,
}

impl Options {
    /// A definition with the activations that are asked for, if any are.
    pub(crate) fn with_activations(
        &self,
        own: &Definition,
        is_calibrated: impl Fn(Role) -> bool,
    ) -> Definition {
        self.activations.map_or_else(|| own.clone(), |it| own.with_activations(it, is_calibrated))
    }
}

/// Is told the bytes read so far and in all.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

impl Default for Rank {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl Rank {
    /// A consecutive range. The first ranks get one more where the units do not divide.
    pub(crate) fn share(self, units: usize) -> Range<usize> {
        let start = |rank: usize| units / self.count * rank + rank.min(units % self.count);
        start(self.index)..start(self.index + 1)
    }
}

/// Where a process stands in both kinds of parallelism.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shard {
    pub tensor: Rank,
    pub expert: Rank,
}

impl Shard {
    pub(crate) fn check(self) -> Result<()> {
        for (kind, Rank { index, count }) in [("tensor", self.tensor), ("expert", self.expert)] {
            if index >= count {
                return Err(Error::usage(format!(
                    "there is no {kind}-parallel rank {index} of {count}; ranks count from 0"
                )));
            }
        }
        Ok(())
    }

    /// The ids of this rank's experts.
    pub fn local_experts(self, experts: usize) -> Result<Range<usize>> {
        if self.expert.count > experts {
            return Err(Error::shape(format!(
                "{experts} experts cannot be split over {} ranks; use at most {experts}",
                self.expert.count
            )));
        }
        Ok(self.expert.share(experts))
    }

    pub(crate) fn overall(self) -> Rank {
        let Self { tensor, expert } = self;
        Rank {
            index: expert.index.saturating_mul(tensor.count).saturating_add(tensor.index),
            count: expert.count.saturating_mul(tensor.count),
        }
    }
}

/// What routed experts are rounded into, and how.
#[derive(Debug, Clone, Copy)]
pub struct Quantize {
    /// Of both products.
    pub format: Format,
    /// Whether scales are searched for the least error.
    pub search: bool,
}
