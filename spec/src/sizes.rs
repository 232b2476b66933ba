//! Whether a definition works at the sizes that arrive with its weights.

use crate::{
    Definition, Error, Gemm, Kind, Part, Projection, Shape, Source,
    shape::{MAX_WIDTH, within},
};

/// The columns of one MMA, so scales cannot change more often.
pub const COLUMN_GRANULE: usize = 16;

impl Definition {
    /// Checks that the sizes hold whole scale blocks, and suit the storage and the router.
    pub fn check_sizes(&self, shape: &Shape) -> Result<(), Error> {
        self.parts(shape)?.iter().try_for_each(|part| sizes(part).map_err(|it| part.blame(it)))
    }

    /// [`Self::check_sizes`], and that the layouts hold at these sizes, which visits every scale.
    pub fn check(&self, shape: &Shape) -> Result<(), Error> {
        self.check_sizes(shape)?;
        self.parts(shape)?.iter().try_for_each(|part| layouts(part).map_err(|it| part.blame(it)))
    }
}

fn sizes(Part { definition, shape, .. }: &Part) -> Result<(), Error> {
    if definition.kind() != Kind::Linear {
        within("intermediate", Some(shape.intermediate()), MAX_WIDTH)?;
    }
    for &projection in definition.projections() {
        let matrix = definition.matrix(projection.gemm());
        let source @ Source { columns, .. } = definition.source(projection, shape);
        let name = if projection.gemm() == Gemm::GateUp { "hidden" } else { "intermediate" };
        let (granule, reason) = match matrix.format.block_columns() {
            Some(block) => {
                (block, format!("`{}` has one scale per {block} weights", definition.name()))
            }
            None => (COLUMN_GRANULE, format!("weights are multiplied {COLUMN_GRANULE} at a time")),
        };
        if !columns.is_multiple_of(granule) {
            let problem =
                format!("`{name}` is {columns}, but {reason}; use a multiple of {granule}");
            return Err(Error::shape(problem));
        }
        if let Some(size) = matrix.rotation.filter(|&size| !columns.is_multiple_of(size)) {
            return Err(Error::shape(format!(
                "`{name}` is {columns}, but `{}` declares `rotation: Hadamard {{ size: {size} }}` \
                 for it; use a size that divides it",
                definition.name()
            )));
        }
        let row_bytes = columns * matrix.format.element.bits() / 8;
        if let Some(problem) = matrix.storage.misfit(source.tensor_rows, row_bytes) {
            return Err(Error::shape(format!(
                "`{}` cannot have the declared `storage`: {problem}; pad it",
                source.tensor("weight")
            )));
        }
    }
    let groups = definition.routing().and_then(|routing| routing.groups);
    groups.and_then(|groups| groups.misfit(shape)).map_or(Ok(()), |problem| {
        Err(Error::shape(format!("the routing's groups do not suit this shape: {problem}")))
    })
}

fn layouts(Part { definition, shape, .. }: &Part) -> Result<(), Error> {
    for &projection in definition.projections().iter().filter(|&&it| it != Projection::Gate) {
        let (matrix, source) =
            (definition.matrix(projection.gemm()), definition.source(projection, shape));
        let Some(scale) = matrix.format.scale else { continue };
        let [rows, columns] = scale.per.grid(source.tensor_rows, source.columns);
        matrix.scales.check(&source.tensor("scale"), rows, columns)?;
    }
    Ok(())
}
