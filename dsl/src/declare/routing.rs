//! `routing DeepSeekV3 { score: |logit| sigmoid(logit), selection_bias: true, normalize: true }`

use nibble_moe_codegen::spec::{ApplyWeights, Groups, Routing, Score};

use super::function;
use crate::{
    report::{Parsed, all},
    scope::Names,
    syntax::{Cursor, Fields, Item, Kind, expression},
};

const FIELDS: &[&str] =
    &["score", "selection_bias", "groups", "normalize", "scale", "apply_weights"];

pub fn item(item: &Item) -> Parsed<Routing> {
    read(&item.fields(FIELDS)?, None)
}

pub fn reference(cursor: &mut Cursor, names: &Names) -> Parsed<Routing> {
    let (name, base) = names.find(cursor, Kind::Routing, |scope| &scope.routings)?;
    read(&Fields::overrides(cursor, name, FIELDS), Some(base))
}

fn read(fields: &Fields, base: Option<&Routing>) -> Parsed<Routing> {
    let score = fields.required("score", "Softmax", base.map(|base| base.score.clone()), score);
    let selection_bias =
        fields.or("selection_bias", base.is_some_and(|base| base.selection_bias), Cursor::boolean);
    let inherited = base.and_then(|base| base.groups);
    let groups = fields.or("groups", inherited, |cursor| groups(cursor, inherited));
    let normalize =
        fields.or("normalize", base.is_some_and(|base| base.normalize), Cursor::boolean);
    let scale = fields.or("scale", base.map_or(1.0, |base| base.scale), |cursor| {
        cursor.finite_number("a routing's scale")
    });
    let inherited = base.map_or(ApplyWeights::Output, |base| base.apply_weights);
    let apply_weights = fields.or("apply_weights", inherited, |cursor| {
        cursor.choice(
            "weighting",
            &[("Output", ApplyWeights::Output), ("Input", ApplyWeights::Input)],
        )
    });
    Ok(Routing {
        score: score?,
        selection_bias: selection_bias?,
        groups: groups?,
        normalize: normalize?,
        scale: scale?,
        apply_weights: apply_weights?,
    })
}

fn score(cursor: &mut Cursor) -> Parsed<Score> {
    let start = cursor.span();
    if cursor.eat("Softmax") {
        return Ok(Score::Softmax);
    }
    if !cursor.eat("|") {
        return Err(cursor.expected("`Softmax` or a function such as `|logit| sigmoid(logit)`"));
    }
    let list = cursor.take_until("|");
    let arguments = all(list.list(|cursor| cursor.new_name("a name, such as `logit`")))?;
    if arguments.len() != 1 {
        return Err(cursor.report.help(
            start.to(list.end),
            format!("a score takes 1 value, but this one takes {}", arguments.len()),
            "it is a function of one expert's logit, as in `|logit| sigmoid(logit)`",
        ));
    }
    let body = expression::expression(cursor)?;
    function::lower(&arguments, &body, cursor.report).map(Score::Function)
}

fn groups(cursor: &mut Cursor, base: Option<Groups>) -> Parsed<Option<Groups>> {
    if cursor.eat("None") {
        return Ok(None);
    }
    if !cursor.at("{") {
        return Err(cursor.expected("`None` or `{ count: …, keep: …, best: … }`"));
    }
    let fields = Fields::braces(cursor, "`groups`", &["count", "keep", "best"])?;
    let size = |name: &str, example, inherited, most: usize| {
        fields.required(name, example, inherited, |cursor| {
            cursor.integer(&format!("`{name}`"), 1..=most as u64).map(|size| size as usize)
        })
    };
    let count = size("count", "8", base.map(|base| base.count), Groups::MAX_COUNT);
    let keep = size("keep", "4", base.map(|base| base.keep), Groups::MAX_COUNT);
    let best = size("best", "2", base.map(|base| base.best), u16::MAX.into());
    let (count, keep) = (count?, keep?);
    if keep > count {
        let message = format!("`keep` is {keep}, but `count` is only {count}");
        return Err(fields.refuse(&["keep", "count"], message, "lower `keep` or raise `count`"));
    }
    Ok(Some(Groups { count, keep, best: best? }))
}
