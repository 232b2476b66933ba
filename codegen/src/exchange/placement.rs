//! Which rank holds which expert.

use std::ops::RangeInclusive;

use crate::Error;

const RANKS: RangeInclusive<usize> = 2..=super::MOST_RANKS;

/// The rank of each expert. Every rank has at least one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Placement {
    ranks: usize,
    rank_of_expert: Vec<usize>,
}

impl Placement {
    /// Without a table, ranks hold consecutive experts, and the first ones take any that are over.
    pub fn new(experts: usize, ranks: usize, table: Option<&[usize]>) -> Result<Self, Error> {
        let refuse = |problem| Err(Error::shape(problem));
        if !RANKS.contains(&ranks) {
            let (least, most) = RANKS.into_inner();
            return refuse(format!("`ranks` is {ranks}, but must be {least} to {most}"));
        }
        let share = |rank| vec![rank; experts / ranks + usize::from(rank < experts % ranks)];
        let table = table.map_or_else(|| (0..ranks).flat_map(share).collect(), <[_]>::to_vec);
        if table.len() != experts {
            return refuse(format!(
                "`rank_of_expert` has {} entries, but needs one for each of the {experts} experts",
                table.len()
            ));
        }
        if let Some(expert) = table.iter().position(|&rank| rank >= ranks) {
            return refuse(format!(
                "`rank_of_expert` puts expert {expert} on rank {}, but the ranks are 0 to {}",
                table[expert],
                ranks - 1
            ));
        }
        if let Some(rank) = (0..ranks).find(|rank| !table.contains(rank)) {
            return refuse(format!(
                "rank {rank} of {ranks} holds none of the {experts} experts; give each at least one"
            ));
        }
        Ok(Self { ranks, rank_of_expert: table })
    }

    /// How many there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// A rank's experts, in the order that its layer has them.
    pub fn experts_of(&self, rank: usize) -> Vec<usize> {
        (0..self.rank_of_expert.len()).filter(|&id| self.rank_of_expert[id] == rank).collect()
    }

    /// Each expert's rank, and its index among that rank's.
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.rank_of_expert.iter().scan(vec![0; self.ranks], |counts, &rank| {
            counts[rank] += 1;
            Some((rank, counts[rank] - 1))
        })
    }
}
