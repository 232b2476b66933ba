//! JSON as Python and people write it, with each value's place kept for error messages.

use std::{fmt, fs, path::Path};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use crate::{
    Error, Result,
    file::{refuse_other_kinds, unreadable},
};

/// The parser recurses, so nesting is bounded to keep it within the stack.
const MAX_DEPTH: usize = 64;
/// The index of a model with a million tensors takes a fifth of this.
const MAX_BYTES: u64 = 512 << 20;

/// Unlike `serde_json::Value`, this holds the `Infinity` and `NaN` that Python writes.
#[derive(Debug)]
enum Value {
    Null,
    Flag(bool),
    Number(f64),
    Text(String),
    List(Vec<Value>),
    /// Sorted by key. As in Python, the last of equal keys counts.
    Object(Vec<(String, Value)>),
}

/// A parsed file.
#[derive(Debug)]
pub(crate) struct Document {
    file: String,
    root: Value,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let failed = |error| unreadable(path, error);
        let metadata = fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() || metadata.len() > MAX_BYTES {
            return Err(unreadable(path, "it is not a regular file of at most 512 MiB"));
        }
        let bytes = fs::read(path).map_err(failed)?;
        refuse_other_kinds(path, &bytes)?;
        // A byte-order mark may say UTF-16, which PowerShell's `>` writes.
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        // A shard index is tens of megabytes of strict JSON, which has the faster parser.
        // That also knows where a truncated file ends.
        let parsed = serde_json::from_str(&text).or_else(|error| match error.is_eof() {
            true => Err(error.to_string()),
            false => json5::from_str(&text).map_err(|error| error.to_string()),
        });
        match parsed {
            Ok(root @ Value::Object(_)) => Ok(Self { file: path.display().to_string(), root }),
            Ok(other) => Err(unreadable(path, format!("it holds {other}, not a JSON object"))),
            Err(error) => Err(unreadable(path, format!("it is not valid JSON: {error}"))),
        }
    }

    pub fn root(&self) -> Node<'_> {
        Node { file: &self.file, path: String::new(), value: &self.root }
    }
}

/// A value and where it stands. A missing key and `null` are alike.
#[derive(Debug, Clone)]
pub(crate) struct Node<'a> {
    file: &'a str,
    path: String,
    value: &'a Value,
}

impl<'a> Node<'a> {
    pub fn get(&self, key: &str) -> Self {
        let value = match self.value {
            Value::Object(entries) => {
                let position = entries.binary_search_by(|entry| entry.0.as_str().cmp(key));
                position.ok().map(|position| &entries[position].1)
            }
            _ => None,
        };
        self.child(key, value.unwrap_or(&Value::Null))
    }

    /// Whether the key is written, if only as `null`.
    pub fn has(&self, key: &str) -> bool {
        matches!(self.value, Value::Object(entries) if entries.iter().any(|entry| entry.0 == key))
    }

    fn child(&self, key: impl fmt::Display, value: &'a Value) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { file: self.file, path: format!("{}{dot}{key}", self.path), value }
    }

    pub fn present(self) -> Option<Self> {
        (!matches!(self.value, Value::Null)).then_some(self)
    }

    /// As `present`, but `{}` also counts as left out.
    pub fn filled(self) -> Option<Self> {
        self.present().filter(|it| !matches!(it.value, Value::Object(all) if all.is_empty()))
    }

    /// Reads a value that may be left out.
    pub fn optional<T>(self, read: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        self.present().as_ref().map(read).transpose()
    }

    pub fn flag(&self) -> Result<bool> {
        match self.value {
            Value::Flag(flag) => Ok(*flag),
            _ => Err(self.must_be("true or false")),
        }
    }

    pub fn number(&self) -> Result<f64> {
        match self.value {
            Value::Number(number) if !number.is_nan() => Ok(*number),
            _ => Err(self.must_be("a number")),
        }
    }

    pub fn count(&self) -> Result<usize> {
        match *self.value {
            Value::Number(n) if n >= 1.0 && n.fract() == 0.0 => Ok(n as usize),
            _ => Err(self.must_be("a positive whole number")),
        }
    }

    pub fn text(&self) -> Result<&'a str> {
        match self.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.must_be("a string")),
        }
    }

    /// The items of a list; none if it is left out.
    pub fn items(&self) -> Result<Vec<Self>> {
        match self.value {
            Value::List(items) => {
                Ok((0..).zip(items).map(|(i, item)| self.child(i, item)).collect())
            }
            Value::Null => Ok(Vec::new()),
            _ => Err(self.must_be("a list")),
        }
    }

    /// The entries of an object; none if it is left out.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        match self.value {
            Value::Object(entries) => {
                Ok(entries.iter().map(|(key, value)| (&**key, self.child(key, value))).collect())
            }
            Value::Null => Ok(Vec::new()),
            _ => Err(self.must_be("an object")),
        }
    }

    /// The entries of an object of strings, by key. Unlike `entries`, it allocates nothing for each.
    pub fn texts(&self) -> Result<impl Iterator<Item = Result<(&'a str, &'a str)>>> {
        let Value::Object(entries) = self.value else { return Err(self.must_be("an object")) };
        Ok(entries.iter().map(|(key, value)| match value {
            Value::Text(text) => Ok((&**key, &**text)),
            _ => Err(self.child(key, value).must_be("a string")),
        }))
    }

    pub fn value(&self) -> impl fmt::Display {
        self.value
    }

    pub fn must_be(&self, expected: &str) -> Error {
        Error::Checkpoint(format!("{self}, but must be {expected}"))
    }
}

/// A clause such as "`n_group` in config.json is 8".
impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` in {} is {}", self.path, self.file, self.value)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("not set"),
            Self::Flag(flag) => flag.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::List(_) => f.write_str("a list"),
            Self::Object(_) => f.write_str("an object"),
        }
    }
}

impl<'de> de::Deserialize<'de> for Value {
    fn deserialize<D: de::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        Depth(0).deserialize(input)
    }
}

#[derive(Clone, Copy)]
struct Depth(usize);

type Parsed<E> = std::result::Result<Value, E>;

impl<'de> DeserializeSeed<'de> for Depth {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Parsed<D::Error> {
        if self.0 == MAX_DEPTH {
            return Err(de::Error::custom(format!("more than {MAX_DEPTH} levels of nesting")));
        }
        input.deserialize_any(Depth(self.0 + 1))
    }
}

impl<'de> Visitor<'de> for Depth {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Parsed<E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Parsed<E> {
        Ok(Value::Flag(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Parsed<E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Parsed<E> {
        Ok(Value::Number(number as f64))
    }

    /// Tokenizer limits are often written as 10^30.
    fn visit_u128<E>(self, number: u128) -> Parsed<E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_i128<E>(self, number: i128) -> Parsed<E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Parsed<E> {
        Ok(Value::Number(number))
    }

    fn visit_str<E>(self, text: &str) -> Parsed<E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Parsed<A::Error> {
        let items = std::iter::from_fn(|| list.next_element_seed(self).transpose());
        items.collect::<std::result::Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Parsed<A::Error> {
        let mut entries: Vec<(String, Value)> = Vec::new();
        while let Some(key) = object.next_key()? {
            entries.push((key, object.next_value_seed(self)?));
        }
        entries.reverse();
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|later, kept| later.0 == kept.0);
        Ok(Value::Object(entries))
    }
}
