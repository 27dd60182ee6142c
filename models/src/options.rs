//! A model's own settings, which arrive as text.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};

#[derive(Default)]
pub(crate) struct Options {
    given: BTreeMap<String, String>,
    used: RefCell<Vec<String>>,
}

impl Options {
    pub(crate) fn new(given: BTreeMap<String, String>) -> Self {
        Self { given, used: RefCell::default() }
    }

    pub(crate) fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.given.get(name) else { return Ok(None) };
        self.used.borrow_mut().push(name.into());
        text.parse().map(Some).map_err(|error| anyhow!("{name} can't be {text:?}: {error}"))
    }

    pub(crate) fn within<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: FromStr<Err: Display> + PartialOrd + Display,
    {
        self.get(name)?.map(|value| within(name, value, range)).transpose()
    }

    /// Those that were given and asked for.
    pub(crate) fn used(&self) -> Vec<String> {
        self.used.borrow().clone()
    }
}

pub(crate) fn within<T: PartialOrd + Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    let (low, high) = (range.start(), range.end());
    ensure!(range.contains(&value), "{name} must be from {low} to {high}, not {value}");
    Ok(value)
}
