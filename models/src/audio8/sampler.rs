//! Audio8's own way from logits to a code.
//!
//! The candidates are cut by their chances at temperature 1, and only then tempered. Each that is
//! kept runs a race with a random number of its own. If the first book's winner repeats a recent
//! one, a second and warmer draw stands in for it.

use tch::{Kind, Tensor};

use crate::backend::Backend;
use crate::kernels::choose;
pub(super) use crate::kernels::choose::{Draws, Filter, Sampling};
use crate::probe;

/// The highest logits in order, with their indices and their chances' running total.
pub(super) struct Ranked {
    logits: Tensor,
    pub(super) indices: Tensor,
    covered: Tensor,
}

impl Ranked {
    pub(super) fn new(logits: &Tensor, top_k: i64) -> Self {
        let (sorted, indices) = logits.to_kind(Kind::Float).sort_stable(true, 1, true);
        let covered = sorted.softmax(1, None).cumsum(1, None);
        let [logits, indices, covered] =
            [sorted, indices, covered].map(|it| it.slice(1, 0, top_k, 1));
        Self { logits, indices, covered }
    }

    /// The tempered logits, with minus infinity for those that are dropped.
    pub(super) fn filtered(&self, Filter { temperature, top_p }: Filter) -> Tensor {
        let is_dropped = self.covered.gt(if top_p < 1.0 { top_p } else { f64::INFINITY });
        _ = is_dropped.narrow(1, 0, 1).fill_(0);
        let tempered = (&self.logits - self.logits.narrow(1, 0, 1)) / temperature;
        tempered.masked_fill(&is_dropped, f64::NEG_INFINITY)
    }
}

/// A hash of 32 bits, the same as the kernel's.
fn mix(numbers: Tensor) -> Tensor {
    let fold =
        |x: Tensor, shift: i64| x.bitwise_xor_tensor(&x.bitwise_right_shift_tensor_scalar(shift));
    let times = |x: Tensor, odd: i64| (x * odd).bitwise_and(0xffff_ffff);
    fold(
        times(
            fold(times(fold(numbers.bitwise_and(0xffff_ffff), 16), 0x21f0_aaad), 15),
            0x735a_2d97,
        ),
        15,
    )
}

impl Draws {
    fn uniforms(&self, draw: i64, candidates: &Tensor) -> Tensor {
        let (rows, _, books) = self.codes.size3().expect("it was built so");
        let turns = &self.frames * (books + 1) + draw;
        if let Some(noise) = &self.noise {
            let places = turns.unsqueeze(1) * noise.size()[3] + candidates;
            return noise.view([rows, -1]).gather(1, &places, false);
        }
        let own = mix(mix(self.seeds.shallow_clone()) + turns).unsqueeze(1);
        let bits = mix(own.bitwise_xor_tensor(&mix(candidates.shallow_clone())));
        (bits.bitwise_right_shift_tensor_scalar(9).to_kind(Kind::Float) + 0.5) / f64::from(1 << 23)
    }
}

impl Sampling {
    /// Chooses among the first `candidates` logits, notes the code, and returns its row of `table`.
    /// A code past the table's end stops the row.
    pub(super) fn choose(
        self,
        backend: Backend,
        (logits, candidates): (&Tensor, i64),
        book: i64,
        draws: &Draws,
        table: &Tensor,
    ) -> Tensor {
        if let Some(next) = choose::choose(backend, self, (logits, candidates), book, draws, table)
        {
            return next;
        }
        let (ranked, size) =
            (Ranked::new(&logits.narrow(1, 0, candidates), self.top_k), table.size()[0]);
        let race = |filter, draw| {
            let scores =
                ranked.filtered(filter) - (-draws.uniforms(draw, &ranked.indices).log()).log();
            probe::noted("draw", ranked.indices.gather(1, &scores.argmax(1, true), false))
        };
        let (mut codes, frames) = (draws.codes.select(2, book), draws.frames.unsqueeze(1));
        let mut code = race(self.usual, if book == 0 { 0 } else { book + 1 });
        if book == 0 {
            let earlier = &frames - Tensor::arange(self.window, (Kind::Int64, frames.device())) - 1;
            let matches = codes.gather(1, &earlier.clamp_min(0), false).eq_tensor(&code);
            // The first frame never counts.
            let repeats =
                matches.logical_and(&earlier.ge(1)).any_dim(1, true).logical_and(&code.lt(size));
            code = race(self.on_repeat, 1).where_self(&repeats, &code);
        }
        _ = codes.scatter_(1, &frames, &code);
        table.index_select(0, &code.clamp_max(size - 1).squeeze_dim(1))
    }
}
