//! `epilogue SoftCapGlu(gate, up; cap = 30.0) { … }`

use nibble_moe_codegen::spec::{Epilogue, Expr, Function};

use super::{check_arguments, function};
use crate::{
    limits,
    report::{Parsed, all},
    scope::Names,
    syntax::{Cursor, Fields, Item, Kind, Token, expression},
};

/// An epilogue whose parameters are still open.
pub struct Template {
    gated: bool,
    /// With their defaults.
    parameters: Vec<(String, Option<Parameter>)>,
    /// Its inputs are the gate (if gated), the up value, then every parameter.
    function: Function,
}

#[derive(Clone, Copy)]
enum Parameter {
    Constant(f32),
    PerExpert,
}

pub fn item(item: &Item) -> Parsed<Template> {
    let mut rest = item.rest;
    let (report, signature_span) = (rest.report, rest.span());
    let mut signature = rest.group("(")?;
    let values = all(signature.take_until(";").list(|cursor| {
        let name = cursor.new_name("a name, such as `up`")?;
        if cursor.at("=") {
            let help = "parameters follow a `;`, as in `(gate, up; cap = 30.0)`";
            return Err(report.help(name.span, format!("`{name}` cannot have a default"), help));
        }
        Ok(name)
    }));
    let parameters = all(signature.list(|cursor| {
        let name = cursor.new_name("the name of a parameter")?;
        Ok((name, cursor.eat("=").then(|| parameter(cursor)).transpose()?))
    }));
    let (values, parameters) = (values?, parameters?);
    let roles: &[_] = match values.len() {
        1 => &["up"],
        2 => &["gate", "up"],
        count => {
            return Err(report.help(
                signature_span,
                format!("an epilogue takes 1 or 2 values, but `{}` takes {count}", item.name),
                "write `(up)` or `(gate, up)`; parameters follow a `;`, as in `(gate, up; cap)`",
            ));
        }
    };
    if let Some((name, _)) = parameters.get(limits::PARAMETERS) {
        let message = format!("an epilogue has at most {} parameters", limits::PARAMETERS);
        return Err(report.error(name.span, message));
    }
    let inputs: Vec<&Token> =
        values.iter().copied().chain(parameters.iter().map(|&(name, _)| name)).collect();
    check_arguments(&inputs, roles, report);
    let body = expression::block(rest.group("{")?)?;
    Ok(Template {
        gated: values.len() == 2,
        parameters: parameters.iter().map(|&(name, value)| (name.text.clone(), value)).collect(),
        function: function::lower(&inputs, &body, report)?,
    })
}

pub fn reference(cursor: &mut Cursor, names: &Names) -> Parsed<Epilogue> {
    let (name, template) = names.find(cursor, Kind::Epilogue, |scope| &scope.epilogues)?;
    let known: Vec<_> = template.parameters.iter().map(|(name, _)| name.as_str()).collect();
    let fields = Fields::overrides(cursor, name, &known);
    let values = template.parameters.iter().map(|(name, default)| {
        fields.required(name, "1.0", *default, parameter).map(|value| (name, value))
    });

    let value_count = 1 + usize::from(template.gated);
    let mut inputs: Vec<_> = (0..value_count).map(Expr::Input).collect();
    let mut per_expert = Vec::new();
    for (name, value) in all(values)? {
        match value {
            Parameter::Constant(value) => inputs.push(Expr::Constant(value)),
            Parameter::PerExpert => {
                inputs.push(Expr::Input(value_count + per_expert.len()));
                per_expert.push(name.clone());
            }
        }
    }
    let function = function::substitute(&template.function, &inputs);
    Ok(Epilogue { gated: template.gated, per_expert, function })
}

fn parameter(cursor: &mut Cursor) -> Parsed<Parameter> {
    if cursor.eat("PerExpert") {
        Ok(Parameter::PerExpert)
    } else if cursor.peek().is_some_and(|token| token.is_word() && !token.is("Infinity")) {
        Err(cursor.expected("a number, `Infinity` or `PerExpert`"))
    } else {
        cursor.number().map(Parameter::Constant)
    }
}
