//! Lets tests see what happens inside a network. In the program itself it does nothing.

use tch::Tensor;

#[cfg(not(test))]
pub(crate) fn note(_name: &str, _value: impl FnOnce() -> Tensor) {}

pub(crate) fn noted(name: &str, value: Tensor) -> Tensor {
    note(name, || value.shallow_clone());
    value
}

#[cfg(test)]
pub(crate) use self::recording::{Notes, note, record};

#[cfg(test)]
mod recording {
    use std::cell::RefCell;
    use std::collections::HashMap;

    use tch::Kind;

    use super::Tensor;

    /// Each name's values, in the order in which they came.
    pub(crate) type Notes = HashMap<String, Vec<Tensor>>;

    thread_local!(static NOTES: RefCell<Option<Notes>> = const { RefCell::new(None) });

    pub(crate) fn note(name: &str, value: impl FnOnce() -> Tensor) {
        NOTES.with_borrow_mut(|notes| {
            if let Some(notes) = notes {
                let copy = value().to_dtype(Kind::Float, false, true);
                notes.entry(name.into()).or_default().push(copy);
            }
        });
    }

    /// Notes that become part of a graph are renewed whenever it is replayed.
    pub(crate) fn record<T>(work: impl FnOnce() -> T) -> (T, Notes) {
        NOTES.set(Some(Notes::new()));
        (work(), NOTES.take().unwrap())
    }
}
