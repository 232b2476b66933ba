//! Collects mistakes, so that parsing can go on and report several together.

use std::cell::{Cell, RefCell};

use crate::limits;

/// Says that a mistake is already in the [`Report`]. What depends on it fails silently.
#[derive(Debug, Clone, Copy)]
pub struct Reported;

pub type Parsed<T> = Result<T, Reported>;

/// A run of tokens. It keeps both ends because a stable compiler cannot join spans.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub first: proc_macro2::Span,
    pub last: proc_macro2::Span,
}

impl From<proc_macro2::Span> for Span {
    fn from(span: proc_macro2::Span) -> Self {
        Self { first: span, last: span }
    }
}

impl Span {
    pub fn to(self, end: Self) -> Self {
        Self { first: self.first, last: end.last }
    }
}

pub struct Mistake {
    pub span: Span,
    pub message: String,
    pub help: Option<String>,
    /// Another place that plays a part. A macro cannot show it, so the message must do without.
    pub related: Option<(Span, &'static str)>,
}

/// The mistakes of one file, string or macro.
#[derive(Default)]
pub struct Report {
    mistakes: RefCell<Vec<Mistake>>,
    omitted: Cell<usize>,
}

impl Report {
    fn add(&self, mistake: Mistake) -> Reported {
        if self.is_full() {
            self.omitted.update(|count| count + 1);
        } else {
            self.mistakes.borrow_mut().push(mistake);
        }
        Reported
    }

    pub fn error(&self, span: Span, message: impl Into<String>) -> Reported {
        self.add(Mistake { span, message: message.into(), help: None, related: None })
    }

    pub fn help(&self, span: Span, message: impl Into<String>, help: impl AsRef<str>) -> Reported {
        let (message, help) = (message.into(), Some(help.as_ref().into()));
        self.add(Mistake { span, message, help, related: None })
    }

    /// Reports something that clashes with an `earlier` place, which has a label.
    pub fn clash(
        &self,
        span: Span,
        message: String,
        earlier: (Span, &'static str),
        help: &str,
    ) -> Reported {
        self.add(Mistake { span, message, help: Some(help.into()), related: Some(earlier) })
    }

    /// Reports a name that is none of `known`, and returns the one that was probably meant.
    pub fn unknown<'a>(
        &self,
        span: Span,
        message: String,
        name: &str,
        known: &[&'a str],
    ) -> Option<&'a str> {
        let nearest = if self.is_full() { None } else { nearest(name, known) };
        self.suggest(span, message, nearest, known);
        nearest
    }

    /// Reports a format, a function or another such `what` that is none of `known`. There a similar
    /// name is mostly another thing, as `Int2` is to `Int1`, so only a slip gets a suggestion.
    pub fn unsupported(&self, span: Span, what: &str, name: &str, known: &[&str]) -> Reported {
        let meant = known.iter().filter(|_| !self.is_full()).find(|known| is_slip_for(name, known));
        let fault = if meant.is_some() || known.is_empty() { "unknown" } else { "unsupported" };
        self.suggest(span, format!("{fault} {what} `{name}`"), meant.copied(), known)
    }

    fn suggest(
        &self,
        span: Span,
        message: String,
        meant: Option<&str>,
        known: &[&str],
    ) -> Reported {
        match meant {
            Some(meant) => self.help(span, message, format!("did you mean `{meant}`?")),
            None if known.is_empty() => self.error(span, message),
            None => self.help(span, message, format!("use {}", one_of(known))),
        }
    }

    /// The mistakes in source order, and the number of those left out.
    pub fn finish(self) -> (Vec<Mistake>, usize) {
        let mut mistakes = self.mistakes.into_inner();
        mistakes.sort_by_key(|mistake| mistake.span.first.start());
        (mistakes, self.omitted.get())
    }

    fn is_full(&self) -> bool {
        self.mistakes.borrow().len() >= limits::MISTAKES
    }
}

/// The known name within a third of its length in edits, whatever the case.
fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = name.to_lowercase();
    let distances = known.iter().map(|&k| (strsim::osa_distance(&name, &k.to_lowercase()), k));
    let (distance, nearest) = distances.min_by_key(|&(distance, _)| distance)?;
    (distance <= name.len().max(nearest.len()) / 3).then_some(nearest)
}

/// Whether they differ only in case and underscores, in two swapped letters, or in one letter of a
/// long name with no digits. `E2m3`, `MxUint4` and `ReGlu` are real names, and no slips.
fn is_slip_for(name: &str, known: &str) -> bool {
    const LONG: usize = 7;
    let [name, known] = [name, known].map(|it| it.to_lowercase().replace('_', ""));
    let marks = |name: &str| {
        String::from_iter(name.chars().take(1).chain(name.chars().filter(char::is_ascii_digit)))
    };
    let is_long_word = name.len().max(known.len()) >= LONG && !name.contains(char::is_numeric);
    let is_swap = || strsim::levenshtein(&name, &known) == 2;
    name == known
        || (marks(&name) == marks(&known)
            && strsim::osa_distance(&name, &known) == 1
            && (is_long_word || is_swap()))
}

/// Lists names as in "`a`, `b` or `c`".
pub fn one_of(names: &[&str]) -> String {
    const SHOWN: usize = 32;
    let mut listed: Vec<_> = names.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
    if names.len() > SHOWN {
        listed.push(format!("one of {} more", names.len() - SHOWN));
    }
    let last = listed.pop().unwrap_or_default();
    if listed.is_empty() { last } else { format!("{} or {last}", listed.join(", ")) }
}

/// Gathers every result, where `collect` would stop before the later ones report their mistakes.
pub fn all<T>(results: impl IntoIterator<Item = Parsed<T>>) -> Parsed<Vec<T>> {
    let results: Vec<_> = results.into_iter().collect();
    results.into_iter().collect()
}
