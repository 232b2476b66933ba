//! `weights`, `scales`, `storage` and `rotation`, which together say how the host keeps one matrix.

use nibble_moe_codegen::spec::{COLUMN_GRANULE, Element, Format, Layout, Matrix, Precision, Span};

use super::{format, layout, prelude::PRELUDE, storage};
use crate::{
    report::{Parsed, Reported},
    scope::Names,
    syntax::{Cursor, Fields, Kind},
};

pub const FIELDS: &[&str] = &["weights", "scales", "storage", "rotation"];

/// Those of the fields that are written.
#[derive(Clone, Default)]
pub struct Written {
    pub format: Option<Format>,
    /// The type after `as`.
    pub precision: Option<Precision>,
    pub scales: Option<Layout>,
    pub storage: Option<storage::Named>,
    pub rotation: Option<Option<usize>>,
}

impl Written {
    /// Reads the fields over those of `self`.
    pub fn read(&mut self, fields: &Fields, names: &Names) {
        if let Some((format, precision)) = fields.optional("weights", |it| weights(it, names)) {
            (self.format, self.precision) = (Some(format), precision.or(self.precision));
        }
        self.scales =
            fields.optional("scales", |it| layout::reference(it, names)).or(self.scales.take());
        self.storage = fields.optional("storage", storage::reference).or(self.storage);
        self.rotation = fields.optional("rotation", rotation).or(self.rotation);
    }

    /// The second matrix, which is as the `first` wherever it says nothing.
    pub fn after(&self, first: &Self) -> Self {
        let format = self.format.or(first.format);
        let storage = self.storage.or(first.storage);
        let takes_layout = format.is_some_and(|format| format.scale.is_some())
            && !storage.is_some_and(|storage| storage.is_trt_llm_gen);
        let scales = self.scales.clone().or_else(|| first.scales.clone().filter(|_| takes_layout));
        Self {
            format,
            precision: self.precision,
            scales,
            storage,
            rotation: self.rotation.or(first.rotation),
        }
    }

    pub fn is_trt_llm_gen(&self) -> bool {
        self.storage.is_some_and(|storage| storage.is_trt_llm_gen)
    }

    /// Checks that the fields agree with each other, and with the layer's `precision`.
    pub fn resolve(&self, precision: Precision, fields: &Fields) -> Parsed<Matrix> {
        let (format, storage) =
            (self.format.ok_or(Reported)?, self.storage.unwrap_or_default().storage);
        if let Some(own) = self.precision.filter(|&own| own != precision) {
            let message =
                format!("these weights are cast to `{own}`, but the others to `{precision}`");
            fields.refuse(
                &["weights"],
                message,
                &format!("write `as {precision}`, or leave `as` out"),
            );
        } else if let Element::Table(values) = format.element
            && let Some(value) = values.iter().find(|it| precision.round(**it).is_infinite())
        {
            fields.refuse(
                &["weights"],
                format!("this format's table holds {value:e}, which does not fit in `{precision}`"),
                "make the table's values smaller, and the scales larger",
            );
        }
        let slice_bytes = COLUMN_GRANULE * format.element.bits() / 8;
        if let Some(block) = storage.block_bytes.filter(|it| !it.is_multiple_of(slice_bytes)) {
            let bits = format.element.bits();
            fields.refuse(
                &["storage", "weights"],
                format!("this storage cuts rows every {block} bytes, which {bits}-bit weights do not divide"),
                &format!("make `block_bytes` a multiple of {slice_bytes} too, or `None`"),
            );
        }
        let in_tiles = format.scale.is_some_and(|scale| matches!(scale.per, Span::Tile(..)));
        if in_tiles && (self.is_trt_llm_gen() || storage.shuffle_rows.is_some()) {
            fields.refuse(
                &["storage", "weights"],
                "this storage moves scales with their rows, but rows share the scale of their tile",
                "use `RowMajor`, or `RowMajor { block_bytes: 128 }` for blocked weights",
            );
        }
        let swizzled = self.is_trt_llm_gen() && format.scale.is_some();
        let implied = PRELUDE.get(Kind::Layout, if swizzled { "Swizzled128x4" } else { "Linear" });
        let scales = self.scales.as_ref().or(implied).expect("it is built in").clone();
        if Some(&scales) != implied && format.scale.is_none() {
            let help = "remove `scales`, or give the format a `scale`";
            fields.refuse(
                &["scales", "weights"],
                "these weights have no block scales to lay out",
                help,
            );
        } else if Some(&scales) != implied && swizzled {
            fields.refuse(
                &["scales", "storage"],
                "`TrtLlmGen` lays scales out as `Swizzled128x4`, but `scales` says otherwise",
                "remove `scales`, or write `storage: RowMajor`",
            );
        }
        let is_faulty = FIELDS.iter().any(|name| fields.is_faulty(name));
        if is_faulty {
            Err(Reported)
        } else {
            Ok(Matrix { format, scales, storage, rotation: self.rotation.flatten() })
        }
    }
}

/// `Hadamard { size: 32 }`, or `None`.
fn rotation(cursor: &mut Cursor) -> Parsed<Option<usize>> {
    let tokens = cursor.tokens;
    if cursor.choice_or_none("rotation", &[("Hadamard", ())])?.is_none() {
        return Ok(None);
    }
    let fields = Fields::overrides(cursor, &tokens[0], &["size"]);
    let size = fields.required("size", "32", None, |cursor| {
        let given = Matrix::ROTATIONS.into_iter().find(|size| cursor.eat(&size.to_string()));
        given.ok_or_else(|| cursor.expected("`16`, `32`, `64`, `128` or `256`"))
    });
    fields.finish(Some(size?))
}

/// A format, and the type after `as` if there is one.
fn weights(cursor: &mut Cursor, names: &Names) -> Parsed<(Format, Option<Precision>)> {
    let is_typed = cursor.tokens.iter().any(|token| token.is("as"));
    let mut named = cursor.take_until("as");
    let format = format::reference(&mut named, names)
        .and_then(|format| named.finish("`as Bf16`").map(|()| format));
    let precision = is_typed.then(|| cursor.choice("compute type", &Precision::NAMED)).transpose();
    Ok((format?, precision?))
}
