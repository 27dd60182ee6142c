use std::fmt::Display;
use std::io;

use crate::storage::is_outage;

/// Why an input or an output can't be used at all. A fault in one row is kept in that row instead.
#[derive(Debug, thiserror::Error)]
#[error("{location}: {cause}")]
pub struct Error {
    location: String,
    cause: String,
    is_outage: bool,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(location: impl Display, cause: impl Display) -> Self {
        Self { location: location.to_string(), cause: cause.to_string(), is_outage: false }
    }

    /// For `map_err`.
    pub(crate) fn at(location: &str) -> impl Fn(io::Error) -> Self + Copy {
        move |error| Self { is_outage: is_outage(&error), ..Self::new(location, error) }
    }

    /// For a caller that names the location itself.
    pub(crate) fn into_cause(self, location: &str) -> String {
        if self.location == location { self.cause } else { self.to_string() }
    }

    #[doc(hidden)]
    pub fn is_outage(&self) -> bool {
        self.is_outage
    }
}
