//! Cuts one window's tokens at its timestamps, and says where the next window starts.

use std::ops::Range;

#[derive(Debug, PartialEq)]
pub(super) struct Segment {
    /// From the window's start.
    pub(super) frames: Range<i64>,
    /// Its places among the window's tokens.
    pub(super) tokens: Range<usize>,
}

/// Returns the whole segments, and the frames that they account for: at least one.
/// What follows the last pair of timestamps was cut off by the window's end, and is heard again.
pub(super) fn split(tokens: &[i64], first_timestamp: i64, window: i64) -> (Vec<Segment>, i64) {
    let frame = |token: &i64| (*token >= first_timestamp).then(|| 2 * (token - first_timestamp));
    let mut pieces: Vec<&[i64]> =
        tokens.chunk_by(|a, b| frame(a).and(frame(b)).is_none()).collect();
    let is_closed =
        matches!(tokens, [.., text, time] if frame(text).is_none() && frame(time).is_some());
    let is_cut_off = pieces.len() > 1 && !is_closed;
    pieces.truncate(pieces.len() - usize::from(is_cut_off));
    let mut next = 0;
    let segment = |piece: &[i64]| {
        let mut times = piece.iter().filter_map(frame);
        let (start, end) = (times.next().unwrap_or(0), times.next_back().unwrap_or(window));
        next += piece.len();
        Segment { frames: start..end, tokens: next - piece.len()..next }
    };
    let segments: Vec<Segment> = pieces.into_iter().map(segment).collect();
    let heard = segments.last().map(|last| last.frames.end).filter(|&end| is_cut_off && end > 0);
    (segments, heard.unwrap_or(window))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_ends_at_its_last_whole_segment() {
        let frames = |tokens: &[i64]| {
            let (segments, heard) = split(tokens, 100, 3000);
            (segments.iter().map(|it| [it.frames.start, it.frames.end]).collect::<Vec<_>>(), heard)
        };
        assert_eq!(frames(&[100, 1, 150, 160, 2, 200]), (vec![[0, 100], [120, 200]], 3000));
        assert_eq!(frames(&[100, 1, 150, 160, 2]), (vec![[0, 100]], 100));
        assert_eq!(frames(&[100, 1, 150, 150]), (vec![[0, 100]], 100));
        assert_eq!(frames(&[110, 1, 2]), (vec![[20, 3000]], 3000));
        assert_eq!(frames(&[]), (vec![], 3000));
    }
}
