//! TOML values that know their place in the text, so that each mistake gets its line.

use std::fmt;
use std::ops::Range;

use crate::say::escaped;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// The most characters of the user's text that a message repeats.
const MAX_SHOWN: usize = 120;

/// What is wrong with a manifest, and where.
#[derive(Debug, PartialEq, Eq)]
pub struct Mistake {
    /// From 1.
    pub line: usize,
    /// The cause, and often the cure.
    pub message: String,
    source: String,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.message)?;
        if !self.source.is_empty() {
            write!(f, "\n    {}", self.source)?;
        }
        Ok(())
    }
}

impl std::error::Error for Mistake {}

pub type Result<T> = std::result::Result<T, Mistake>;

/// The user's text, short and harmless to a terminal.
pub fn shown(text: &str) -> String {
    match text.char_indices().nth(MAX_SHOWN) {
        Some((end, _)) => escaped(&text.as_bytes()[..end]) + "...",
        None => escaped(text.as_bytes()),
    }
}

impl Mistake {
    pub(crate) fn at(text: &[u8], offset: usize, message: impl fmt::Display) -> Self {
        let is_break = |byte: &u8| *byte == b'\n';
        let before = &text[..offset.min(text.len())];
        let start = before.iter().rposition(is_break).map_or(0, |at| at + 1);
        let source = text[start..].split(is_break).next().unwrap_or_default();
        Self {
            line: before.split(is_break).count(),
            message: message.to_string(),
            source: shown(String::from_utf8_lossy(source).replace('\t', " ").trim()),
        }
    }
}

pub fn parse(text: &str) -> Result<Spanned<DeValue<'_>>> {
    let table = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let mut mistake = Mistake::at(text.as_bytes(), offset, shown(error.message()));
        // Text from a web page has these, and nobody can see them.
        let line = text.split('\n').nth(mistake.line - 1).unwrap_or_default();
        if let Some(space) = line.chars().find(|it| it.is_whitespace() && !it.is_ascii()) {
            let code = u32::from(space);
            mistake.message += &format!("; U+{code:04X} in this line only looks like a space");
        }
        mistake
    })?;
    Ok(Spanned::new(0..0, DeValue::Table(table.into_inner())))
}

/// A value, or an element of a list, with the key that it stands under.
#[derive(Clone)]
pub struct Item<'a> {
    text: &'a str,
    pub key: &'a str,
    place: Range<usize>,
    value: &'a DeValue<'a>,
}

impl<'a> Item<'a> {
    pub fn root(text: &'a str, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self {
            text,
            key: "",
            place: value.span(),
            value: value.get_ref(),
        }
    }

    pub fn mistake(&self, message: impl fmt::Display) -> Mistake {
        Mistake::at(self.text.as_bytes(), self.place.start, message)
    }

    pub fn invalid(&self, why: impl fmt::Display) -> Mistake {
        self.mistake(format_args!("in '{}': {why}", shown(self.key)))
    }

    pub fn is_table(&self) -> bool {
        self.value.is_table()
    }

    /// A table's entries, in the order of the text.
    pub fn entries(&self) -> Result<Vec<Self>> {
        let table = self.value.as_table();
        let table = table.ok_or_else(|| self.invalid("expected a table of KEY = VALUE"))?;
        let entries = table.iter().map(|(key, value)| Self {
            text: self.text,
            key: key.get_ref(),
            place: key.span(),
            value: value.get_ref(),
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|entry| entry.place.start);
        Ok(entries)
    }

    /// Reads each element of a list. A lone value is a list of one.
    pub fn list<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let Some(list) = self.value.as_array() else {
            return Ok(vec![read(self)?]);
        };
        let elements = list.iter().map(|element| Self {
            place: element.span(),
            value: element.get_ref(),
            ..*self
        });
        elements.map(|element| read(&element)).collect()
    }

    pub fn string(&self) -> Result<&'a str> {
        match self.value.as_str() {
            Some(text) if text.contains('\0') => Err(self.invalid("a string cannot hold NUL")),
            Some(text) => Ok(text),
            None => Err(self.invalid("expected a string in quotes")),
        }
    }

    /// A string, or a whole number in decimal.
    pub fn word(&self) -> Result<String> {
        let integer = self.value.as_integer();
        match integer.map(|integer| i64::from_str_radix(integer.as_str(), integer.radix())) {
            Some(Ok(number)) => Ok(number.to_string()),
            Some(Err(_)) => Err(self.invalid("the number is too large")),
            None => self.string().map(Into::into),
        }
    }

    /// As [`Self::word`], or a number with a fraction.
    pub fn number(&self) -> Result<String> {
        let float = self.value.as_float();
        float.map_or_else(|| self.word(), |float| Ok(float.as_str().into()))
    }

    pub fn count(&self) -> Result<u32> {
        let count = self.word().ok().and_then(|word| word.trim().parse().ok());
        count
            .filter(|&count| count > 0)
            .ok_or_else(|| self.invalid(format_args!("expected a number from 1 to {}", u32::MAX)))
    }

    pub fn boolean(&self) -> Result<bool> {
        let value = self.value.as_bool();
        value.ok_or_else(|| self.invalid("expected true or false, without quotes"))
    }
}
