//! `{ name: value, … }`. A mistake in one field leaves the others to be checked.

use std::collections::BTreeSet;

use super::{Cursor, Token};
use crate::report::{Mistake, Parsed, Report, Reported, Span};

pub struct Fields<'a> {
    /// What has the fields, as an error names it, and where.
    owner: (String, Span),
    given: Vec<(&'a Token, Cursor<'a>)>,
    /// Probably meant by a field that was already reported, so not to be reported as missing.
    excused: BTreeSet<String>,
    pub report: &'a Report,
}

impl<'a> Fields<'a> {
    /// Reads the inside of the braces.
    pub fn parse(mut body: Cursor<'a>, (owner, span): (&str, Span), known: &[&str]) -> Self {
        let report = body.report;
        let mut fields = Self {
            owner: (owner.into(), span),
            given: Vec::new(),
            excused: BTreeSet::new(),
            report,
        };
        while !body.is_empty() {
            let mut field = body.take(field_length(body.tokens));
            let separated = body.eat(",") || body.is_empty();
            let Ok(name) = field.word("a field").and_then(|name| field.expect(":").map(|()| name))
            else {
                fields.excused.extend(known.iter().map(|&name| name.to_owned()));
                continue;
            };
            if !separated && let Some(last) = field.tokens.last() {
                if last.is(";") {
                    field = field.take(field.tokens.len() - 1);
                }
                report.error(last.span, format!("expected `,` after the value of `{name}`"));
            }
            fields.add(name, field, known);
        }
        fields
    }

    /// Reads the braces that are the value of the field `owner`.
    pub fn braces(cursor: &mut Cursor<'a>, owner: &str, known: &[&str]) -> Parsed<Self> {
        let span = cursor.span();
        Ok(Self::parse(cursor.group("{")?, (owner, span), known))
    }

    /// Reads the braces that may follow an item's name to override its fields.
    pub fn overrides(cursor: &mut Cursor<'a>, name: &Token, known: &[&str]) -> Self {
        let body = cursor.group_if("{").unwrap_or_else(|| cursor.take(0));
        Self::parse(body, (&format!("`{name}`"), name.span), known)
    }

    fn add(&mut self, name: &'a Token, value: Cursor<'a>, known: &[&str]) {
        if let Some((first, _)) = self.given.iter().find(|(first, _)| first.is(&name.text)) {
            let mistake = Mistake::new(name.span, format!("`{name}` is given more than once"));
            self.report.add(mistake.related(first.span, "first given here").help("remove one"));
        } else if known.contains(&name.text.as_str()) {
            self.given.push((name, value));
        } else {
            let message = format!("{} has no field `{name}`", self.owner.0);
            let meant = self.report.unknown(name.span, message, &name.text, known);
            self.excused.extend(meant.map(String::from));
        }
    }

    /// Fails if a field was misspelt or malformed, for checks that its default would mislead.
    pub fn all_understood(&self) -> Parsed<()> {
        if self.excused.is_empty() { Ok(()) } else { Err(Reported) }
    }

    /// Reports values that do not go together, at the first of the fields `names` that is given.
    pub fn refuse(
        &self,
        names: &[&str],
        message: impl Into<String>,
        help: impl Into<String>,
    ) -> Reported {
        let span = names.iter().find_map(|name| self.span(name));
        self.report.help(span.unwrap_or(self.owner.1), message, help)
    }

    /// The span of a field's value, if it is given.
    pub fn span(&self, name: &str) -> Option<Span> {
        self.value(name).map(|value| value.whole_span())
    }

    fn value(&self, name: &str) -> Option<Cursor<'a>> {
        self.given.iter().find(|(given, _)| given.is(name)).map(|&(_, value)| value)
    }

    /// A field's value, or `default` if it is left out.
    pub fn or<T>(
        &self,
        name: &str,
        default: T,
        read: impl FnOnce(&mut Cursor<'a>) -> Parsed<T>,
    ) -> Parsed<T> {
        Ok(self.optional(name, read)?.unwrap_or(default))
    }

    pub fn optional<T>(
        &self,
        name: &str,
        read: impl FnOnce(&mut Cursor<'a>) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        let Some(mut cursor) = self.value(name) else { return Ok(None) };
        let value = read(&mut cursor)?;
        cursor.finish("`,` or `}`").map(|()| Some(value))
    }

    /// A field that must be given, as in `example`, unless it is `inherited`.
    pub fn required<T>(
        &self,
        name: &str,
        example: &str,
        inherited: Option<T>,
        read: impl FnOnce(&mut Cursor<'a>) -> Parsed<T>,
    ) -> Parsed<T> {
        self.optional(name, read)?.or(inherited).ok_or_else(|| self.missing(name, example))
    }

    /// Checks that a field is given, as in `example`.
    pub fn require(&self, name: &str, example: &str) -> Parsed<()> {
        self.value(name).map(|_| ()).ok_or_else(|| self.missing(name, example))
    }

    fn missing(&self, name: &str, example: &str) -> Reported {
        if self.excused.contains(name) {
            return Reported;
        }
        let (owner, span) = &self.owner;
        let help = format!("add it, as in `{name}: {example}`");
        self.report.help(*span, format!("{owner} is missing the field `{name}`"), help)
    }
}

/// A field ends at a comma or, if that was forgotten, where the next `name:` starts.
fn field_length(tokens: &[Token]) -> usize {
    let closure = tokens.get(2).is_some_and(|token| token.is("|"));
    let bar = || tokens.iter().skip(3).take_while(|token| !token.is(":")).position(|t| t.is("|"));
    let after_arguments = closure.then(bar).flatten().map_or(0, |bar| bar + 3);
    let starts_field = |at: usize| {
        at > 0 && tokens[at].is_word() && tokens.get(at + 1).is_some_and(|next| next.is(":"))
    };
    (after_arguments..tokens.len())
        .find(|&at| tokens[at].is(",") || starts_field(at))
        .unwrap_or(tokens.len())
}
