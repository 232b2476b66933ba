//! One rank's part of a block.
//!
//! Ranks run whole blocks and their outputs are summed. Expert parallelism deals out the routed
//! experts, and tensor parallelism the width between each expert's two products. The shared expert's
//! width is dealt out among all the ranks.

use std::{collections::BTreeMap, mem, ops::Range};

use nibble_moe_spec::{COLUMN_GRANULE, GateUpOrder, Role, Span};
use rayon::prelude::*;

use crate::{
    Error, Result,
    matrix::{Matrix, Part, greatest_common_divisor},
    options::{Options, Rank},
    survey::{Mlp, Survey},
};

impl Survey {
    /// Takes a rank's share of each part, and leaves out of the block what other ranks add.
    pub(super) fn split(&mut self, options: &Options) -> Result<BTreeMap<Role, Split>> {
        let (shard, mut splits) = (options.shard, BTreeMap::new());
        let rank = shard.overall();
        if let Some(block) = self.definition.block_mut() {
            let is_normed = block.has(Role::SharedNorm);
            let share = |mlp| Some((Role::Shared, Split::of_shared(mlp, rank, is_normed)?));
            let shared = self.parts.remove(&Role::Shared).filter(|_| !options.host.keeps_shared);
            splits.extend(shared.and_then(share));
            if splits.is_empty() {
                block.shared = None;
                block.norms.remove(&Role::SharedNorm);
            }
            if shard.tensor.index > 0 {
                block.zero_experts += mem::take(&mut block.identity_experts);
            }
            self.outline.iter_mut().for_each(|outline| outline.keep_only(block));
        }
        if let (Some(norm), 2..) = (self.definition.needs_whole_experts(), shard.tensor.count) {
            return Err(Error::unsupported(format!(
                "`{}` has a `{norm}`, which needs all of each expert's width, so it cannot be split \
                 by tensor parallelism",
                self.definition.name()
            )));
        }
        for (role, mlp) in mem::take(&mut self.parts) {
            let split = match role {
                Role::Experts => Split::of_routed(mlp, shard.tensor)?,
                _ => Split::whole(mlp, rank.index == 0),
            };
            splits.insert(role, split);
        }
        Ok(splits)
    }
}

/// A rank's part of the width of an [`Mlp`].
pub(crate) struct Split {
    pub mlp: Mlp,
    pub range: Range<usize>,
    /// Whether it adds the down matrix's bias, which one rank must.
    pub leads: bool,
}

impl Split {
    pub fn whole(mlp: Mlp, leads: bool) -> Self {
        Self { range: 0..mlp.width(), mlp, leads }
    }

    /// Every rank must get some of the routed experts' width.
    fn of_routed(mlp: Mlp, rank: Rank) -> Result<Self> {
        let (width, step, module) = (mlp.width(), step(&mlp), &mlp.down()[0].module);
        if rank.count > 1 && has_partial_group(&mlp.down()[0]) {
            return Err(Error::unsupported(format!(
                "`{module}` has act-order groups that do not divide its {width} columns, so it \
                 cannot be split by whole groups; use expert parallelism"
            )));
        }
        let units = width.div_ceil(step);
        if rank.count > units {
            return Err(Error::shape(format!(
                "the {width} columns of `{module}` are split in whole blocks of {step}, so they \
                 cannot serve {} ranks; use at most {units}, or expert parallelism",
                rank.count
            )));
        }
        Ok(Self::new(mlp, rank.share(units), rank))
    }

    /// Later ranks may get none of a shared expert.
    fn of_shared(mlp: Mlp, rank: Rank, is_normed: bool) -> Option<Self> {
        if is_normed || has_partial_group(&mlp.down()[0]) {
            return (rank.index == 0).then(|| Self::whole(mlp, true));
        }
        let share = rank.share(mlp.width().div_ceil(step(&mlp)));
        (!share.is_empty()).then(|| Self::new(mlp, share, rank))
    }

    fn new(mlp: Mlp, units: Range<usize>, rank: Rank) -> Self {
        let range = units.start * step(&mlp)..mlp.width().min(units.end.saturating_mul(step(&mlp)));
        Self { mlp, range, leads: rank.index == 0 }
    }

    /// One of its matrices and the part of that which is held: some columns of a down matrix, or the
    /// rows that feed them.
    pub fn part(&self, projection: usize, expert: usize) -> (&Matrix, Part) {
        let (matrix, down) =
            (&self.mlp.projections[projection].experts[expert], self.down_part(expert));
        if projection + 1 == self.mlp.projections.len() {
            return (matrix, down);
        }
        let fed = down.columns.into_iter();
        let rows = match matrix.order {
            GateUpOrder::Separate => fed.collect(),
            GateUpOrder::GateFirst | GateUpOrder::UpFirst => {
                fed.clone().chain(fed.map(|row| row + self.mlp.width())).collect()
            }
            _ => fed.flat_map(|row| [2 * row, 2 * row + 1]).collect(),
        };
        (matrix, Part { rows, ..matrix.whole() })
    }

    /// With act-order, it is the columns of whole groups, which lie anywhere and differ between
    /// experts.
    fn down_part(&self, expert: usize) -> Part {
        let (down, width) = (&self.mlp.down()[expert], self.mlp.width());
        let Some(size) = act_order_group(down).filter(|_| self.range.len() < width) else {
            return Part { columns: self.range.clone().collect(), ..down.whole() };
        };
        let (groups, index) = (self.range.start / size..self.range.end / size, down.groups());
        let columns = (0..width).filter(|&column| groups.contains(&(index[column] as usize)));
        Part { columns: columns.collect(), groups: Some(groups), ..down.whole() }
    }

    /// Reads everything that is held but the weights.
    pub fn check_values(&self) -> Result<()> {
        for (expert, down) in self.mlp.down().iter().enumerate() {
            down.check_groups()?;
            // Groups of unequal size would give experts unequal widths.
            let (found, expected) = (self.down_part(expert).columns.len(), self.range.len());
            if found != expected {
                return Err(Error::unsupported(format!(
                    "`{}` has act-order groups of unequal size, so it cannot be split by whole groups: \
                     this rank's hold {found} columns, not {expected}; use expert parallelism",
                    down.module
                )));
            }
        }
        let experts = self.mlp.down().len();
        let fault =
            (0..self.mlp.projections.len() * experts).into_par_iter().find_map_first(|at| {
                let (matrix, part) = self.part(at / experts, at % experts);
                matrix.check_values(&part).err()
            });
        fault.map_or(Ok(()), Err)
    }
}

fn act_order_group(matrix: &Matrix) -> Option<usize> {
    let scale = matrix.format().scale.filter(|scale| scale.act_order)?;
    Some(scale.per.extent(matrix.weight.columns)[1])
}

fn has_partial_group(down: &Matrix) -> bool {
    let stored = down.scales.as_ref().map(|scales| scales.per);
    act_order_group(down).is_some_and(|size| stored != Some(Span::Columns(size)))
}

/// The least width that cuts no block of either product's scales.
fn step(mlp: &Mlp) -> usize {
    let [first, down] = mlp.samples().map(|it| it.format().scale.map(|scale| scale.per));
    let rows = if let Some(Span::Tile(rows, _)) = first { rows } else { 1 };
    let columns = match down {
        Some(Span::Columns(columns) | Span::Tile(_, columns)) => columns,
        Some(Span::Row) | None => COLUMN_GRANULE,
    };
    (rows / greatest_common_divisor(rows, columns)).saturating_mul(columns)
}
