//! What the benchmarks of models share.

pub(crate) mod budget;
pub(crate) mod listening;
pub(crate) mod outputs;
pub(crate) mod record;
mod sketch;
pub(crate) mod speech;
pub(crate) mod stand;
pub(crate) mod text;
pub(crate) mod trial;
pub(crate) mod workers;
