use std::fmt::Display;
use std::io;

use crate::storage::outage_kind;

/// Why an input or an output can't be used at all. A fault in one row is kept in that row instead.
#[derive(Debug, thiserror::Error)]
#[error("{location}: {cause}")]
pub struct Error {
    location: String,
    cause: String,
    outage: Option<io::ErrorKind>,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why an input can't be read, before its location is put in front.
pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

impl Error {
    pub(crate) fn new(location: impl Display, cause: impl Display) -> Self {
        Self { location: location.to_string(), cause: cause.to_string(), outage: None }
    }

    /// For `map_err`.
    pub(crate) fn at(location: &str) -> impl Fn(io::Error) -> Self + Copy {
        move |error| Self { outage: outage_kind(&error), ..Self::new(location, error) }
    }

    /// For a caller that names the location itself.
    pub(crate) fn into_cause(self, location: &str) -> String {
        if self.location == location { self.cause } else { self.to_string() }
    }

    /// The kind of outage that caused it, if one did.
    #[doc(hidden)]
    pub fn outage(&self) -> Option<io::ErrorKind> {
        self.outage
    }
}

/// The kind says whether it is an outage, which is all that survives the way back from a worker.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.outage.unwrap_or(io::ErrorKind::Other), error.to_string())
    }
}
