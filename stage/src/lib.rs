//! What a model stage is, and how the engine speaks to the process that runs it.

#![forbid(unsafe_code)]

mod code;
#[doc(hidden)]
mod kind;
mod spec;

// These serve the engine and its model processes, and are no part of the stable interface.
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod secrets;
#[doc(hidden)]
pub mod serve;

#[doc(hidden)]
pub use code::{Code, CodeContents, Role};
pub use spec::{Device, ModelSpec, Precision};
