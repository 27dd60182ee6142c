//! Native FLAC streams.

use super::sink::Sink;
use super::{Effort, compressed};
use crate::error::Result;
use crate::info::Info;
use crate::source::Source;

/// `source` starts after any leading ID3v2 tags.
pub(super) fn decode(source: Source<'_>, sink: &mut Sink<'_>) -> Result<()> {
    compressed::decode(source, sink)
}

pub(super) fn info(source: Source<'_>, _effort: Effort) -> Result<Info> {
    compressed::info(source)
}
