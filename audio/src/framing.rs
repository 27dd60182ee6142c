//! Cutting a clip into overlapping frames.

use std::ops::Range;

use crate::vector::Scratch;

/// What happens to frames that reach past the clip.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Edges {
    /// They are left out.
    Snip,
    /// Frames are centred on their hops, and the clip is mirrored at both ends.
    Mirror,
    /// Frames are centred on their hops, and there is silence around the clip.
    Silence,
    /// Frames are centred on the starts of their hops, and there is silence around the clip.
    Centred,
    /// The last frame may be short. It is filled with its own mean, so the rest is zero once the
    /// mean is removed.
    ShortLast,
}

/// Lengths are in samples. Only centred frames may be shorter than their hop.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Framing {
    pub(crate) length: usize,
    pub(crate) hop: usize,
    pub(crate) edges: Edges,
    /// How far into the samples the first frame's hop starts. It is 0 for a whole clip.
    skew: usize,
}

/// Where a block of a streamed clip lies. The default is the clip's start.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Position {
    /// The first frame to compute.
    pub(crate) frame: usize,
    /// The first sample that is held.
    pub(crate) sample: usize,
}

impl Framing {
    pub(crate) const fn new(length: usize, hop: usize, edges: Edges) -> Self {
        Self { length, hop, edges, skew: 0 }
    }

    /// The same frames, with both frames and samples counted from `position`.
    pub(crate) fn at(self, position: Position) -> Self {
        Self { skew: position.frame * self.hop - position.sample, ..self }
    }

    /// The first sample that must be held for `frame` and those after it. The margin covers
    /// centring, mirroring at the clip's end and pre-emphasis.
    pub(crate) fn first_needed(&self, frame: usize) -> usize {
        (frame * self.hop).saturating_sub(2 * self.length)
    }

    pub(crate) fn count(&self, samples: usize) -> usize {
        let overlap = self.length.saturating_sub(self.hop);
        match self.edges {
            Edges::Centred if samples == 0 => 0,
            Edges::Centred => 1 + (samples - self.length % 2) / self.hop,
            Edges::Snip => samples.saturating_sub(overlap) / self.hop,
            Edges::Mirror => (samples + self.hop / 2) / self.hop,
            Edges::Silence => samples.div_ceil(self.hop),
            Edges::ShortLast => samples.saturating_sub(overlap).div_ceil(self.hop),
        }
    }

    /// A clip that is cut off after this many samples still has the same first `frames`.
    pub(crate) fn reach(&self, frames: usize) -> usize {
        self.skew + frames * self.hop + self.length
    }

    /// Where frame `index` starts, which can be before the clip does.
    #[inline(always)]
    fn start(&self, index: usize) -> isize {
        let lead = match self.edges {
            Edges::Mirror | Edges::Silence => self.length / 2 - self.hop / 2,
            Edges::Centred => self.length / 2,
            Edges::Snip | Edges::ShortLast => 0,
        };
        (self.skew + index * self.hop) as isize - lead as isize
    }

    /// The samples in a stretch of `frames` consecutive frames.
    fn stretch(&self, frames: usize) -> usize {
        (frames - 1) * self.hop + self.length
    }

    /// Copies a stretch of frames into `out`, making up whatever lies outside the clip.
    pub(crate) fn copy(&self, samples: &[f32], frames: Range<usize>, out: &mut [f32]) {
        let (start, total) = (self.start(frames.start), samples.len() as isize);
        let length = self.stretch(frames.len());
        let inside = &samples[start.max(0) as usize..(start + length as isize).min(total) as usize];
        let before = (-start).max(0) as usize;
        let after = before + inside.len();
        out[before..after].copy_from_slice(inside);
        match self.edges {
            Edges::Mirror => {
                for n in (0..before).chain(after..length) {
                    let mut at = start + n as isize;
                    while !(0..total).contains(&at) {
                        at = if at < 0 { -1 - at } else { 2 * total - 1 - at };
                    }
                    out[n] = samples[at as usize];
                }
            }
            Edges::Silence | Edges::Centred => {
                out[..before].fill(0.0);
                out[after..length].fill(0.0);
            }
            Edges::ShortLast if after < length => {
                let last = &inside[length - self.length..];
                out[after..length].fill(last.iter().sum::<f32>() / last.len() as f32);
            }
            Edges::ShortLast | Edges::Snip => {}
        }
    }

    /// Deals `frames` out to lanes in stretches of `each`, with a vector to spare after each.
    /// Those at the clip's edges are copied into `spare`. Lanes that are left over repeat the first.
    #[inline(always)]
    pub(crate) fn lanes<'a, const L: usize>(
        &self,
        samples: &'a [f32],
        frames: Range<usize>,
        each: usize,
        spare: &'a mut Scratch,
    ) -> [&'a [f32]; L] {
        let length = self.stretch(each) + L;
        let mut copies = spare.vectors::<L>().as_flattened_mut().chunks_exact_mut(length);
        let mut lanes = [&samples[..0]; L];
        for lane in 0..L {
            let first = frames.start + lane * each;
            let start = usize::try_from(self.start(first)).ok();
            lanes[lane] = if first >= frames.end {
                lanes[0]
            } else if let Some(inside) = start.and_then(|start| samples.get(start..start + length))
            {
                inside
            } else {
                let copy = copies.next().expect("there is a spare stretch for each lane");
                self.copy(samples, first..frames.end.min(first + each), copy);
                copy
            };
        }
        // With equal lengths in plain sight, the compiler checks bounds once for all lanes.
        for lane in &mut lanes {
            *lane = &lane[..length];
        }
        lanes
    }
}
