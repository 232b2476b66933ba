//! The fields of a family, on top of those of the one that it is `like`.

use std::sync::Arc;

use nibble_moe_codegen::spec::Role;
use proc_macro2::Group;
use syn::LitStr;

use super::{
    definition::{Definition, Family},
    expression::{self, Expr, Formula, entries, path, string},
    value::Value,
};
use crate::{
    report::{Parsed, Reported, all},
    scope::{Names, Scope},
    syntax::{Cursor, Item, Kind, Token, TokenKind},
};

/// Gives its names, sizes and spellings to every family that names no other.
pub const ROOT: &str = "Usual";

/// What a module can be to a block. A name with a dot is that of a declaration's tensor.
pub const ROLES: &[&str] = &[
    "experts",
    "gate",
    "up",
    "down",
    "gate_up",
    "router",
    "selection_bias",
    "shared",
    "shared_gate",
    "latent_down",
    "latent_up",
    "others",
    "skip",
];
/// The fields that a family passes on to the layer of its routed experts.
pub const LAYER_FIELDS: &[&str] = &["epilogue", "routing", "result_norm"];
/// Those that it passes on to the block's `shared`.
pub const SHARED_FIELDS: &[&str] = &["epilogue", "gate", "scale"];

/// Those that it passes on to the block.
pub fn block_fields() -> Vec<&'static str> {
    let norms = Role::ALL.into_iter().filter(|role| role.is_norm());
    norms.map(Role::prefix).chain(["identity_experts", "zero_experts"]).collect()
}

const OWN_FIELDS: &[&str] = &["like", "model_types", "names", "spellings"];
const STORAGE_FIELDS: &[&str] = &["gate_up", "transposed", "by_token_id"];
/// Fields that are inherited entry by entry, with their entries. An empty list allows any.
const TABLES: &[(&str, &[&str])] = &[
    ("sizes", &["hidden", "intermediate", "experts", "top_k", "shared", "latent"]),
    ("router", &["bias"]),
    ("shared", SHARED_FIELDS),
    ("biases", &["routed", "dense"]),
    ("defaults", &[]),
    ("assumes", &[]),
];

/// The name after `like`, with no check, so that families can be read in order.
pub fn parent<'a>(item: &Item<'a>) -> Option<&'a str> {
    let TokenKind::Group { tokens, .. } = &item.rest.peek()?.kind else { return None };
    let field = tokens.windows(3).find(|field| field[0].is("like") && field[1].is(":"))?;
    Some(&field[2].text)
}

pub fn item(item: &Item, names: &Names, built_in: &Scope) -> Parsed<Family> {
    let plain = [STORAGE_FIELDS, LAYER_FIELDS, &block_fields()].concat();
    let tables: Vec<_> = TABLES.iter().map(|table| table.0).collect();
    let fields = item.fields(&[OWN_FIELDS, &tables, &plain].concat())?;

    let like = fields.or("like", built_in.get::<Family>(Kind::Family, ROOT), |cursor| {
        Names { built_in, ..*names }.find(cursor, Kind::Family).map(|(_, like)| Some(like))
    });
    let model_types = fields.or("model_types", Vec::new(), |cursor| one_or_more(cursor, string));
    let own_names = fields.or("names", Vec::new(), |cursor| {
        entries(cursor, |at, role, value| {
            if !role.contains('.') {
                check_entry(at, "names", role, ROLES)?;
            }
            one_or_more(value, string)
        })
    });
    let spellings = fields.or("spellings", Vec::new(), |cursor| {
        entries(cursor, |_, _, value| one_or_more(value, path))
    });
    let mut values = Vec::<(String, Formula)>::new();
    for field in plain {
        let value = fields.optional(field, |cursor| expression::read(cursor, field, names));
        values.extend(value.map(|value| (field.into(), value)));
    }
    for &(table, known) in TABLES {
        let read = fields.or(table, Vec::new(), |cursor| {
            entries(cursor, |at, entry, value| {
                check_entry(at, table, entry, known)?;
                expression::read(value, if known.is_empty() { table } else { entry }, names)
            })
        });
        values.extend(read.into_iter().map(|(entry, value)| (format!("{table}.{entry}"), value)));
    }
    fields.finish(())?;

    let mut family = Definition {
        name: item.name.text.clone(),
        summary: summary(&item.tokens[0]),
        model_types,
        ..like.map(|like| (*like.0).clone()).unwrap_or_default()
    };
    let mut stated = own_names.iter().map(|it| &it.0).chain(values.iter().map(|it| &it.0));
    let has_none = |width: &Formula| width.expr == Expr::Constant(Value::Number(0.0));
    // Whoever describes a shared expert has one, though the family that it is like has none.
    if stated.any(|field| field.split('.').next() == Some("shared")) {
        family.values.retain(|field, width| field != "sizes.shared" || !has_none(width));
    }
    family.names.extend(own_names);
    for (key, others) in spellings {
        family.spellings.entry(family.spellings_of(&key)[0].into()).or_default().extend(others);
    }
    let mut defaulted = Vec::new();
    for (field, value) in values {
        let field = match field.split_once('.') {
            Some((table @ ("defaults" | "assumes"), key)) => {
                defaulted.extend((table == "defaults").then(|| key.to_owned()));
                format!("{table}.{}", family.spellings_of(key)[0])
            }
            _ => field,
        };
        family.values.insert(field, Arc::new(value));
    }
    let is_read = |key: &&String| {
        let spellings = family.spellings_of(key);
        family.values.values().any(|value| value.keys.iter().any(|it| spellings.contains(&&**it)))
    };
    let unread = defaulted.iter().find(|key| !family.model_types.is_empty() && !is_read(key));
    if let Some(key) = unread {
        let help = format!("correct its name, or write `config.{key}` where it counts");
        return Err(fields.refuse(&["defaults"], format!("no field reads `{key}`"), &help));
    }
    fields.require("epilogue", "SwiGlu", family.model_types.is_empty() || family.has("epilogue"));
    fields.finish(Family(Arc::new(family)))
}

fn check_entry(at: &Cursor, table: &str, entry: &str, known: &[&str]) -> Parsed<()> {
    if known.is_empty() || known.contains(&entry) {
        return Ok(());
    }
    at.report.unknown(at.span(), format!("`{table}` has no field `{entry}`"), entry, known);
    Err(Reported)
}

/// One value, or a list of them.
fn one_or_more(
    cursor: &mut Cursor,
    read: fn(&mut Cursor) -> Parsed<String>,
) -> Parsed<Vec<String>> {
    match cursor.group_if("[") {
        Some(items) if items.is_empty() => Err(items.expected("at least one name")),
        Some(items) => all(items.list(read)),
        None => Ok(vec![read(cursor)?]),
    }
}

fn summary(first: &Token) -> String {
    let text = |doc: &Group| syn::parse2::<LitStr>(doc.stream().into_iter().last()?.into()).ok();
    first.docs.iter().filter_map(text).map(|it| it.value()).collect::<String>().trim().into()
}
