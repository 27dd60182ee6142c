//! The built-in steps.

pub(crate) mod ahead;
mod assemble;
pub(crate) mod cache;
pub(crate) mod control;
pub(crate) mod decode;
pub(crate) mod function;
pub(crate) mod gather;
pub(crate) mod infer;
pub(crate) mod info;
pub(crate) mod measure;
pub(crate) mod row_source;
pub(crate) mod scan;
pub(crate) mod seen_files;
pub(crate) mod stamp;
pub(crate) mod vad;
