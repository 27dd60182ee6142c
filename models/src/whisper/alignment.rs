//! When each token was said, by dynamic time warping of the decoder's attention to the audio.

use tch::{Device, Kind, Tensor};

use crate::cpu;

/// The frame at which each token ends. `attention` is heads × tokens × the positions that hold audio.
pub(super) fn token_ends(attention: &Tensor, filter_width: i64) -> Vec<i64> {
    let centred = attention - attention.mean_dim(1, true, Kind::Float);
    let spread = centred.square().mean_dim(1, true, Kind::Float).sqrt();
    let mut weights = centred / spread.clamp_min(1e-30);
    let (positions, reach) = (weights.size()[2], filter_width / 2);
    if positions > reach {
        let around = weights.reflection_pad1d([reach, reach]).unfold(2, 2 * reach + 1, 1);
        weights = around.median_dim(3, false).0;
    }
    let costs = -weights.mean_dim(0, false, Kind::Float).to(Device::Cpu).contiguous();
    // With a token as its input, the decoder listens for the next, which starts as that one ends.
    let entries = first_columns(cpu::floats(&costs), positions as usize);
    entries.into_iter().map(|position| 2 * position as i64).collect()
}

#[derive(Clone, Copy)]
enum Move {
    Both,
    Down,
    Along,
}

/// Where the cheapest path from the first cell of `costs` to the last enters each row.
fn first_columns(costs: &[f32], width: usize) -> Vec<usize> {
    let mut moves = Vec::with_capacity(costs.len());
    // These are the totals of the row above, after that of a cell to the left of it.
    let mut above = vec![f32::INFINITY; width + 1];
    above[0] = 0.0;
    for row in costs.chunks(width) {
        let mut totals = vec![f32::INFINITY; width + 1];
        for (column, cost) in row.iter().enumerate() {
            let [both, down, along] = [above[column], above[column + 1], totals[column]];
            let (before, taken) = match () {
                () if both < down && both < along => (both, Move::Both),
                () if down < both && down < along => (down, Move::Down),
                () => (along, Move::Along),
            };
            totals[column + 1] = before + cost;
            moves.push(taken);
        }
        above = totals;
    }
    let mut entries = vec![0; costs.len() / width];
    let (mut row, mut column) = (entries.len() - 1, width - 1);
    while row > 0 && column > 0 {
        match moves[row * width + column] {
            Move::Along => column -= 1,
            taken => {
                entries[row] = column;
                row -= 1;
                column -= usize::from(matches!(taken, Move::Both));
            }
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_follows_the_cheap_cells() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..100 {
            let lengths = Vec::from_iter((0..random.usize(1..8)).map(|_| random.usize(1..6)));
            let width: usize = lengths.iter().sum();
            let (mut starts, mut costs, mut start) = (Vec::new(), Vec::new(), 0);
            for len in lengths {
                let own = start..start + len;
                let cost =
                    |column| random.f32() / 10.0 + if own.contains(&column) { -1.0 } else { 1.0 };
                costs.extend((0..width).map(cost));
                starts.push(start);
                start += len;
            }
            assert_eq!(first_columns(&costs, width), starts);
        }
    }
}
