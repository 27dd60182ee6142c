//! Carries plans and rows between processes. Only this module knows `datafusion-distributed`.

mod access;
mod children;
mod codec;
mod collect;
mod connection;
mod large_lists;
mod options;
mod owner;
mod peers;
mod planning;
mod send_counts;
mod worker;

pub(crate) use self::children::Children;
pub(crate) use self::collect::Collect;
pub(crate) use self::connection::{Connection, Unusable, address_of};
pub use self::options::WorkerOptions;
pub(crate) use self::planning::{Running, start_plan, with_remote_metrics};
pub(crate) use self::send_counts::SendCounts;
pub use self::worker::Worker;

/// Plans are not a stable format, so a client and its workers must be the same release.
/// The last number goes up whenever a step's settings or replies change.
const VERSION: &str = concat!("pipeline ", env!("CARGO_PKG_VERSION"), ", protocol 9");

/// A client tells a worker from any other server by these words.
const WRONG_TOKEN: &str = "the token in PIPELINE_TOKEN is missing or wrong";
