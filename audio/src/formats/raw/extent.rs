//! Where the samples really lie, when a header's size is missing or leaves bytes uncounted.

use std::ops::Range;

use crate::error::Result;
use crate::source::Source;

/// So few zeros after the samples are taken for padding.
const MOST_PADDING: u64 = 4096;

/// The bytes that hold samples, and why the user should doubt them.
pub(super) type Extent = (Range<u64>, Option<String>);

/// What a format's own structure says of the bytes after its counted samples.
#[derive(Clone, Copy, Default)]
pub(super) struct Surplus {
    pub(super) is_chunk: bool,
    /// An outer size includes them.
    pub(super) is_in_file: bool,
}

impl Surplus {
    /// Adds the bytes after `counted` if they seem to be audio, and warns unless they are harmless.
    pub(super) fn settle(
        self,
        source: Source<'_>,
        format: &str,
        counted: Range<u64>,
    ) -> Result<Extent> {
        let surplus = source.len().saturating_sub(counted.end);
        if surplus <= 8 {
            return Ok((counted, None));
        }
        let next = source.read(counted.end..counted.end + MOST_PADDING)?;
        let zeros = next.iter().take_while(|&&byte| byte == 0).count();
        // A byte that pads an odd size may come first.
        let follows = |mark: &[u8]| [1, zeros].iter().any(|&at| next[at..].starts_with(mark));
        let is_tag = follows(b"ID3") || follows(b"TAG") || follows(b"APETAG");
        let is_named = next.get(zeros + 1..zeros + 4).is_some_and(is_name);
        let declared = counted.end.saturating_sub(counted.start);
        Ok(if follows(&source.read(0..4)?) {
            (
                counted,
                Some(format!("another {format} file follows this one's end, and was left out")),
            )
        } else if zeros as u64 == surplus || is_tag || self.is_chunk {
            (counted, None)
        } else if surplus >= declared || self.is_in_file && !is_named {
            let all = declared + surplus;
            let cause =
                format!("the {format} header counts only {declared} of {all} bytes; all were read");
            (counted.start..source.len(), Some(cause))
        } else {
            let cause = format!(
                "{surplus} bytes past the end that the {format} header gives were left out"
            );
            (counted, Some(cause))
        })
    }
}

/// Whether these could be the letters of a chunk's id.
pub(super) fn is_name(id: &[u8]) -> bool {
    id.iter().all(|byte| byte.is_ascii_alphanumeric() || b" _()".contains(byte))
}

/// Writing to a pipe, libsndfile (and so sox) repeats the header wherever it would have rewritten
/// it: at `start`, where the first one ends, and after the samples. Gives what lies between.
pub(super) fn between_headers(source: Source<'_>, start: u64) -> Result<Option<Range<u64>>> {
    let mark = source.read(0..8)?;
    let is_header = |at: u64| source.read(at..at + 8).map(|bytes| bytes == mark);
    let (first, len) = (2 * start, source.len());
    if first > len || !is_header(start)? {
        return Ok(None);
    }
    let is_closed = len - first >= start && is_header(len - start)?;
    Ok(Some(first..if is_closed { len - start } else { len }))
}
