//! Quantizing the host's tensors of one product, for every expert, into row-major codes and scales.

use std::mem::take;

use bytes::Bytes;
use nibble_moe_spec::{DType, Definition, Gemm, Shape};
use rayon::prelude::*;

use super::rounding::Rounding;
use crate::{
    Result, decode,
    host::{HostTensor, HostTensors, expert_count},
    places::Places,
};

pub(super) struct Unquantized<'a> {
    /// How `floats` are arranged.
    pub(super) plain: &'a Definition,
    /// How the result is.
    pub(super) fused: &'a Definition,
    pub(super) shape: &'a Shape,
    pub(super) floats: &'a HostTensors,
    /// Of the names in messages.
    pub(super) prefix: &'a str,
    pub(super) search: bool,
}

impl Unquantized<'_> {
    /// The tensors of a product's matrices, as plain bytes with an expert axis.
    pub(super) fn quantize(&self, gemm: Gemm) -> Result<Vec<(String, HostTensor)>> {
        let rounding = Rounding::new(self.fused.matrix(gemm).format, self.fused.precision);
        let rounding = rounding.search(self.search).rotation(self.fused.rotation(gemm));
        let places = |&it| [self.plain, self.fused].map(|of| Places::new(of, it, self.shape));
        let projections = self.fused.projections().iter().filter(|it| it.gemm() == gemm);
        let moves = Vec::from_iter(projections.map(places));
        // Those that go into one tensor.
        let targets =
            Vec::from_iter(moves.chunk_by(|a, b| a[1].source.prefix == b[1].source.prefix));
        let columns = moves[0][1].source.columns;

        let expert = |expert| {
            let gather = |moves: &&[[Places; 2]]| {
                let mut values = vec![0.0; moves[0][1].source.tensor_rows * columns];
                for [from, to] in *moves {
                    let tensor = &self.floats[&from.source.tensor("weight")];
                    let bytes = tensor.outer(expert);
                    let rows =
                        values[to.row(0) * columns..].par_chunks_mut(to.source.row_step * columns);
                    rows.take(to.source.rows).enumerate().for_each(|(row, values)| {
                        for (value, at) in
                            values[..columns].iter_mut().zip(from.row(row) * columns..)
                        {
                            *value = decode::float(tensor.dtype, &bytes, at);
                        }
                    });
                }
                values
            };
            rounding.round(&Vec::from_iter(targets.iter().map(gather)), columns).map_err(|fault| {
                let mut rows = targets[fault.matrix]
                    .iter()
                    .flat_map(|it| (0..it[1].source.rows).map(move |row| (it, row)));
                let found = rows.find(|([_, to], row)| to.row(*row) == fault.row);
                let ([from, _], row) = found.expect("each row is a projection's");
                let of = self.fused.is_routed().then(|| format!(" of expert {expert}"));
                let (name, of) = (from.source.tensor("weight"), of.unwrap_or_default());
                fault.error(&format!("`{}{name}`{of}", self.prefix), from.row(row))
            })
        };
        let count = expert_count(self.fused, self.shape);
        let mut experts = (0..count).into_par_iter().map(expert).collect::<Result<Vec<_>>>()?;

        let block = rounding.block_size(columns)[1];
        let groups =
            Vec::from_iter((0..columns).flat_map(|it| ((it / block) as i32).to_le_bytes()));
        let mut tensors = Vec::new();
        for (matrix, target) in targets.iter().map(|it| it[0][1].source).enumerate() {
            let halves = target.tensor_rows / target.rows;
            for part in ["weight", "scale", "zero_point", "offset", "global_scale", "group_index"] {
                let pieces = experts.iter_mut().map(|expert| {
                    let rounded = &mut expert[matrix];
                    Bytes::from(match part {
                        "weight" => take(&mut rounded.codes),
                        "scale" => take(&mut rounded.scales),
                        "zero_point" => take(&mut rounded.zero_points),
                        "offset" => take(&mut rounded.offsets),
                        "global_scale" => rounded.global_scale.to_le_bytes().repeat(halves),
                        _ => groups.clone(),
                    })
                });
                let pieces = Vec::from_iter(pieces);
                let shape = [count, pieces[0].len()];
                let stacked =
                    HostTensor::in_pieces(DType::U8, &shape, count, move |at| pieces[at].clone());
                tensors.push((target.tensor(part), stacked));
            }
        }
        Ok(tensors)
    }
}
