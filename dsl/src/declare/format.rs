//! `format NvFp4 { element: E2m1, scale: E4m3 per 16, global: Multiplier }`

use nibble_moe_codegen::spec::{BlockScale, Element, Format, GlobalScale, ScaleType, Span, Table};

use crate::{
    report::{Parsed, all},
    scope::Names,
    syntax::{Cursor, Fields, Item, Kind},
};

const FIELDS: &[&str] = &["element", "scale", "offset", "global", "act_order"];
const OFFSET_TYPES: [(&str, ScaleType); 3] =
    [("Bf16", ScaleType::Bf16), ("F16", ScaleType::F16), ("F32", ScaleType::F32)];
const SPAN_STEP: u64 = 16;

pub fn item(item: &Item) -> Parsed<Format> {
    read(&item.fields(FIELDS)?, None)
}

pub fn reference(cursor: &mut Cursor, names: &Names) -> Parsed<Format> {
    let (name, base) = names.find(cursor, Kind::Format)?;
    read(&Fields::overrides(cursor, name, FIELDS), Some(base))
}

fn read(fields: &Fields, base: Option<&Format>) -> Parsed<Format> {
    let element = fields.required("element", "Int4", base.map(|base| base.element), element);
    let scale = fields.or("scale", base.and_then(|base| base.scale), scale);
    let global = fields.or("global", base.and_then(|base| base.global), |cursor| {
        cursor.choice_or_none("kind of global scale", &GlobalScale::NAMED)
    });
    let act_order = fields.flag("act_order", base.is_some_and(Format::has_group_index));
    let offsets = fields.or("offset", base.and_then(|base| base.element.offsets()), |cursor| {
        cursor.choice_or_none("offset type", &OFFSET_TYPES)
    });
    let element = element?.with_offsets(offsets);
    let scale = scale.map(|scale| BlockScale { act_order, ..scale });
    let format = Format { element, scale, global };
    if element.bits() == 16 && scale.is_some() {
        let help = "write `scale: None`, or choose an `element` of up to 8 bits";
        fields.refuse(&["scale", "element"], "16-bit weights take no block scales", help);
    } else if offsets != element.offsets() {
        let message = format!("an offset takes the place of a zero point, which `{element}` lacks");
        fields.refuse(&["offset", "element"], message, "use `Uint2` to `Uint8`, or `offset: None`");
    } else if element.with_offsets(None).has_zero_points() && scale.is_none() {
        let beside = if offsets.is_some() { "an offset" } else { "a zero point" };
        fields.refuse(
            &["scale", "element"],
            format!("`{element}` has {beside} for each scale, but this format has no scales"),
            "give it some, as in `scale: F16 per 128`",
        );
    } else if act_order && offsets.is_some() {
        let message = "`act_order` is not supported with offsets";
        fields.refuse(&["act_order", "offset"], message, "write `offset: None` for zero points");
    } else if act_order && format.block_columns().is_none() {
        fields.refuse(
            &["act_order", "scale"],
            "`act_order` says which of its row's scales a column has, so it needs blocks of columns",
            "give a block size, as in `scale: F16 per 128`, or write `act_order: false`",
        );
    } else if act_order
        && element.has_zero_points()
        && scale.is_some_and(|it| it.of_type == ScaleType::F32)
    {
        let message = format!("`act_order` is not supported for `{element}` with `F32` scales");
        fields.refuse(&["act_order", "scale", "element"], message, "use `F16` or `Bf16` scales");
    }
    fields.finish(format)
}

fn element(cursor: &mut Cursor) -> Parsed<Element> {
    match cursor.choice("element type", Element::NAMED)? {
        Element::Table(_) => table(cursor).map(Element::Table),
        element => Ok(element),
    }
}

fn table(cursor: &mut Cursor) -> Parsed<Table> {
    let span = cursor.span();
    let Some(list) = cursor.group_if("[") else {
        return Err(cursor.expected("4, 8 or 16 values, as in `Table[-1.0, …, 1.0]`"));
    };
    let values = all(list.list(|value| value.finite_number("a table's value")))?;
    let message = format!("a table has 4, 8 or 16 values, but this one has {}", values.len());
    let help = "give the value of each code of 2, 3 or 4 bits, from code 0 up";
    Table::new(&values).ok_or_else(|| cursor.report.help(span, message, help))
}

fn scale(cursor: &mut Cursor) -> Parsed<Option<BlockScale>> {
    let Some(of_type) = cursor.choice_or_none("scale type", &ScaleType::NAMED)? else {
        return Ok(None);
    };
    if !cursor.eat("per") {
        return Err(cursor.expected("`per 32`, `per Row` or `per [128, 128]`"));
    }
    Ok(Some(BlockScale { of_type, per: span(cursor)?, act_order: false }))
}

fn span(cursor: &mut Cursor) -> Parsed<Span> {
    if cursor.peek().is_some_and(|token| token.is_word()) {
        return cursor.choice("span of a scale", &[("Row", Span::Row)]);
    }
    let at = cursor.span();
    let Some(tile) = cursor.group_if("[") else {
        return cursor.multiple("the block size", SPAN_STEP).map(Span::Columns);
    };
    match all(tile.list(|side| side.multiple("this side of the tile", SPAN_STEP)))?[..] {
        [rows, columns] => Ok(Span::Tile(rows, columns)),
        ref sides => Err(cursor.report.help(
            at,
            format!("a tile of weights has 2 sides, but is given {}", sides.len()),
            "give its rows and columns, as in `[128, 128]`",
        )),
    }
}
