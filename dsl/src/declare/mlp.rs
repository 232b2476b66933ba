//! The fields that describe matrices and what lies between them, in a layer, a linear or a block's
//! part.

use nibble_moe_codegen::spec::{Epilogue, GateUpOrder, Mlp, Precision};

use super::{epilogue, matrix};
use crate::{
    report::{Parsed, Reported},
    scope::Names,
    syntax::Fields,
};

pub const FIELDS: &[&str] =
    &["weights", "scales", "storage", "rotation", "gate_up", "bias", "epilogue"];

/// The fields as they are written. An override starts from these, since in an [`Mlp`] the values
/// that one field implies for another cannot be told from those that were given.
#[derive(Clone, Default)]
pub struct Written {
    first: matrix::Written,
    second: matrix::Written,
    order: Option<GateUpOrder>,
    bias: bool,
    epilogue: Option<Epilogue>,
}

impl Written {
    /// What linears start from, since they have no field `epilogue`.
    pub fn of_linears() -> Self {
        Self { epilogue: Some(Epilogue::identity().clone()), ..Self::default() }
    }

    /// That of the first matrix, which outlasts a mistake in the other fields.
    pub fn precision(&self) -> Parsed<Precision> {
        self.first.precision.ok_or(Reported)
    }

    /// Reads the fields over those of `self`, with the second matrix in the field `second`. A block's
    /// part is `within` the precision of its experts.
    pub fn read(
        &mut self,
        fields: &Fields,
        second: &str,
        within: Option<Parsed<Precision>>,
        names: &Names,
    ) -> Parsed<Mlp> {
        let example = if within.is_some() { "Bf16" } else { "NvFp4 as Bf16" };
        fields.require("weights", example, self.first.format.is_some());
        self.first.read(fields, names);
        let of_second = fields.optional(second, |cursor| {
            let own = Fields::braces(cursor, second, matrix::FIELDS)?;
            self.second.read(&own, names);
            own.finish(()).map(|()| own)
        });
        let order =
            fields.optional("gate_up", |it| it.choice("gate and up order", &GateUpOrder::NAMED));
        (self.order, self.bias) = (order.or(self.order), fields.flag("bias", self.bias));
        let read = |cursor: &mut _| epilogue::reference(cursor, names);
        self.epilogue = fields.required("epilogue", "SwiGlu", self.epilogue.take(), read).ok();

        let help = "add `as Bf16` or `as F16`, the type of the input, the products and the output";
        let uncast =
            |_| fields.refuse(&["weights"], "these weights do not say what they are cast to", help);
        let precision = within.unwrap_or_else(|| self.precision().map_err(uncast))?;
        let order = self.epilogue.as_ref().map(|it| self.row_order(it.gated, fields));
        // A mistake that the second matrix would inherit is reported for the first alone.
        let gate_up = self.first.resolve(precision, fields)?;
        let second = (!fields.is_faulty(second)).then(|| self.second.after(&self.first));
        let down =
            second.ok_or(Reported)?.resolve(precision, of_second.as_ref().unwrap_or(fields))?;
        let (order, epilogue) = order.zip(self.epilogue.clone()).ok_or(Reported)?;
        Ok(Mlp { gate_up, down, order, bias: self.bias, epilogue, activations: None })
    }

    fn row_order(&self, gated: bool, fields: &Fields) -> GateUpOrder {
        let interleaved = self.first.is_trt_llm_gen() && gated;
        let implied =
            if interleaved { GateUpOrder::InterleavedUpFirst } else { GateUpOrder::Separate };
        let order = self.order.unwrap_or(implied);
        if order != implied && !gated {
            fields.refuse(
                &["gate_up", "epilogue"],
                "this layer has no gate matrix, since its epilogue takes one value",
                "remove `gate_up`, or use an epilogue of `(gate, up)` such as `SwiGlu`",
            );
        } else if order != implied && interleaved {
            fields.refuse(
                &["gate_up", "storage"],
                format!("`TrtLlmGen` orders rows as `{implied}`, but `gate_up` is `{order}`"),
                "remove `gate_up`, or write `storage: RowMajor`",
            );
        }
        order
    }
}
