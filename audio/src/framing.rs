//! Cutting a clip into overlapping frames.

/// What happens to frames that reach past the clip.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Edges {
    /// They are left out.
    Snip,
    /// Frames are centred on their hops, and the clip is mirrored at both ends.
    Mirror,
    /// Frames are centred on their hops, and there is silence around the clip.
    Silence,
    /// The last frame may be short. It is filled with its own mean, so the rest is zero once the
    /// mean is removed.
    ShortLast,
}

/// Lengths are in samples.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Framing {
    pub(crate) length: usize,
    pub(crate) hop: usize,
    pub(crate) edges: Edges,
}

impl Framing {
    pub(crate) fn count(&self, samples: usize) -> usize {
        let overlap = self.length - self.hop;
        match self.edges {
            Edges::Snip => samples.saturating_sub(overlap) / self.hop,
            Edges::Mirror => (samples + self.hop / 2) / self.hop,
            Edges::Silence => samples.div_ceil(self.hop),
            Edges::ShortLast => samples.saturating_sub(overlap).div_ceil(self.hop),
        }
    }

    /// Where frame `index` starts, which can be before the clip does.
    #[inline(always)]
    fn start(&self, index: usize) -> isize {
        let lead = match self.edges {
            Edges::Mirror | Edges::Silence => self.length / 2 - self.hop / 2,
            Edges::Snip | Edges::ShortLast => 0,
        };
        (index * self.hop) as isize - lead as isize
    }

    /// Copies frame `index` into `frame`, making up whatever lies outside the clip.
    pub(crate) fn copy(&self, samples: &[f32], index: usize, frame: &mut [f32]) {
        let (start, total) = (self.start(index), samples.len() as isize);
        let frame = &mut frame[..self.length];
        let inside =
            &samples[start.max(0) as usize..(start + self.length as isize).min(total) as usize];
        let before = (-start).max(0) as usize;
        let after = before + inside.len();
        frame[before..after].copy_from_slice(inside);
        match self.edges {
            Edges::Mirror => {
                for n in (0..before).chain(after..self.length) {
                    let mut at = start + n as isize;
                    while !(0..total).contains(&at) {
                        at = if at < 0 { -1 - at } else { 2 * total - 1 - at };
                    }
                    frame[n] = samples[at as usize];
                }
            }
            Edges::Silence => {
                frame[..before].fill(0.0);
                frame[after..].fill(0.0);
            }
            Edges::ShortLast if after < self.length => {
                frame[after..].fill(inside.iter().sum::<f32>() / inside.len() as f32)
            }
            Edges::ShortLast | Edges::Snip => {}
        }
    }

    /// Up to `L` frames, one for each lane, each rounded up to whole vectors. Those at the clip's
    /// edges are copied into `spare`, and lanes that are left over repeat the first.
    #[inline(always)]
    pub(crate) fn lanes<'a, const L: usize>(
        &self,
        samples: &'a [f32],
        indices: std::ops::Range<usize>,
        spare: &'a mut [[f32; L]],
    ) -> [&'a [[f32; L]]; L] {
        let (vectors, count) = (self.length.div_ceil(L), indices.len());
        let mut frames: [&[[f32; L]]; L] = [&[]; L];
        for ((frame, index), copy) in
            frames.iter_mut().zip(indices).zip(spare.chunks_exact_mut(vectors))
        {
            let start = usize::try_from(self.start(index)).ok();
            *frame = match start.and_then(|start| samples.get(start..start + vectors * L)) {
                Some(inside) => inside.as_chunks().0,
                None => {
                    self.copy(samples, index, copy.as_flattened_mut());
                    copy
                }
            };
        }
        let first = frames[0];
        frames[count..].fill(first);
        frames
    }
}
