//! `format NvFp4 { element: E2m1, scale: E4m3 per 16, global: Multiplier }`

use nibble_moe_codegen::spec::{BlockScale, Element, Format, GlobalScale, ScaleType, Span};

use crate::{
    limits,
    report::Parsed,
    scope::Names,
    syntax::{Cursor, Fields, Item, Kind},
};

const FIELDS: &[&str] = &["element", "scale", "global"];
const BLOCK_STEP: u64 = 16;

pub fn item(item: &Item) -> Parsed<Format> {
    read(&item.fields(FIELDS, &[])?, None)
}

pub fn reference(cursor: &mut Cursor, names: &Names) -> Parsed<Format> {
    let (name, base) = names.find(cursor, Kind::Format, |scope| &scope.formats)?;
    read(&Fields::overrides(cursor, name, FIELDS), Some(base))
}

fn read(fields: &Fields, base: Option<&Format>) -> Parsed<Format> {
    let element = fields.required("element", "Int4", base.map(|base| base.element), element);
    let scale = fields.required(
        "scale",
        "Bf16 per 32",
        base.map(|base| (base.transitional_scale(), base.transitional_block())),
        scale,
    );
    let global = fields.or("global", base.and_then(|base| base.global), global);
    let (scale, block) = scale?;
    let scale = Some(BlockScale { of_type: scale, per: Span::Columns(block), act_order: false });
    Ok(Format { element: element?, scale, global: global? })
}

fn element(cursor: &mut Cursor) -> Parsed<Element> {
    use Element::*;
    let options = [("Int4", Int4), ("Int4Offset8", Int4Offset8), ("E2m1", E2m1)];
    cursor.choice("element type", &options, &["Table", "Int8", "E4m3", "E5m2", "Bf16", "F16"])
}

fn scale(cursor: &mut Cursor) -> Parsed<(ScaleType, usize)> {
    use ScaleType::*;
    let options = [("Bf16", Bf16), ("E4m3", E4m3), ("Ue8m0", Ue8m0)];
    let scale = cursor.choice("scale type", &options, &["F16", "F32"])?;
    if !cursor.eat("per") {
        return Err(cursor.expected("`per` and a block size, as in `per 32`"));
    }
    let span = cursor.span();
    let block = cursor.integer("the block size", BLOCK_STEP..=limits::EXTENT)?;
    if block % BLOCK_STEP != 0 {
        let above = block.next_multiple_of(BLOCK_STEP);
        return Err(cursor.report.help(
            span,
            format!("the block size is {block}, but must be a multiple of {BLOCK_STEP}"),
            format!("the nearest are {} and {above}", above - BLOCK_STEP),
        ));
    }
    Ok((scale, block as usize))
}

fn global(cursor: &mut Cursor) -> Parsed<Option<GlobalScale>> {
    use GlobalScale::*;
    let options = [("Multiplier", Some(Multiplier)), ("Divisor", Some(Divisor)), ("None", None)];
    cursor.choice("kind of global scale", &options, &[])
}
