//! Joins and splits spans of speech at the best pauses, until their lengths are within limits.
//!
//! Every place to cut has a cost, and so has speech that is left out. The cheapest way through a
//! recording is found by dynamic programming, in time that is linear in its length.

mod places;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use self::places::{Place, places};
use crate::activity::{Activity, SAMPLE_RATE};

/// How long a piece may be, in samples.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// Shorter spans are joined to their neighbours, or else left out. With 0, none is either.
    pub min: usize,
    /// Longer spans are split. It must be [`Limits::NARROWEST`] above `min`, or more.
    pub max: usize,
    /// No piece has a longer pause in it.
    pub max_pause: usize,
}

impl Limits {
    /// The least room between `min` and `max` in which a place to cut is sure to be found.
    pub const NARROWEST: usize = SAMPLE_RATE / 2;

    /// Limits that only split, and so lose no speech.
    pub fn at_most(max: usize) -> Self {
        Self { min: 0, max, max_pause: 0 }
    }
}

/// The cheapest way to a place: its cost, and the place before it.
#[derive(Clone, Copy)]
struct Way {
    cost: f64,
    from: usize,
    /// Whether what lies between the two places is a piece, or is left out.
    is_kept: bool,
}

impl Activity {
    /// Pieces of `spans` that are all within `limits`, in order.
    ///
    /// Spans are left as they are if they all fit. They must be in order and not overlap, as those
    /// of [`Activity::spans`] do.
    pub fn cut(&self, spans: &[Range<usize>], limits: &Limits) -> Vec<Range<usize>> {
        let fits = |span: &Range<usize>| (limits.min..=limits.max).contains(&span.len());
        let may_join = |left: &Range<usize>, right: &Range<usize>| {
            limits.min > 0 && right.start - left.end <= limits.max_pause
        };
        let mut pieces = Vec::new();
        for run in spans.chunk_by(may_join) {
            if run.iter().all(fits) {
                pieces.extend_from_slice(run);
            } else {
                pieces.extend(cheapest_pieces(&places(self, run, limits.max), limits));
            }
        }
        pieces
    }

    /// All of `spans`, in order, in windows whose pieces add up to `max` samples at most.
    ///
    /// The pauses between a window's pieces don't count. Only a span longer than `max` is split.
    pub fn pack(&self, spans: &[Range<usize>], max: usize) -> Vec<Vec<Range<usize>>> {
        let mut windows: Vec<Vec<Range<usize>>> = Vec::new();
        let mut room = 0;
        for piece in self.cut(spans, &Limits::at_most(max)) {
            let len = piece.len();
            match windows.last_mut().filter(|_| len <= room) {
                Some(window) => window.push(piece),
                None => {
                    windows.push(vec![piece]);
                    room = max;
                }
            }
            room -= len;
        }
        windows
    }
}

fn cheapest_pieces(places: &[Place], limits: &Limits) -> Vec<Range<usize>> {
    let mut ways = vec![Way { cost: 0.0, from: 0, is_kept: false }];
    // These are the places where a piece that ends here could start, with the cheapest first.
    let mut starts = VecDeque::<usize>::new();
    let mut next_start = 0;
    let mut skipping = ways[0];
    for (index, place) in places.iter().enumerate().skip(1) {
        while next_start < index && place.end - places[next_start].start >= limits.min {
            while starts.back().is_some_and(|&last| ways[last].cost >= ways[next_start].cost) {
                starts.pop_back();
            }
            starts.push_back(next_start);
            next_start += 1;
        }
        while starts.front().is_some_and(|&first| place.end - places[first].start > limits.max) {
            starts.pop_front();
        }
        if ways[index - 1].cost < skipping.cost {
            skipping = Way { cost: ways[index - 1].cost, from: index - 1, is_kept: false };
        }
        skipping.cost += (place.end - places[index - 1].start) as f64 / SAMPLE_RATE as f64;
        let keeping =
            starts.front().map(|&from| Way { cost: ways[from].cost, from, is_kept: true });
        let way = keeping.filter(|way| limits.min == 0 || way.cost <= skipping.cost);
        let way = way.unwrap_or(skipping);
        ways.push(Way { cost: way.cost + place.cost, ..way });
    }
    let mut pieces = Vec::new();
    let mut index = places.len() - 1;
    while index > 0 {
        let Way { from, is_kept, .. } = ways[index];
        if is_kept {
            pieces.push(places[from].start..places[index].end);
        }
        index = from;
    }
    pieces.reverse();
    pieces
}
