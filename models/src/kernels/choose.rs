//! Draws a code from logits in one kernel, with a second draw if the first repeats a recent code.

use tch::{Kind, Tensor};

use super::{bits, kernel, optional, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{Number, Tensor as Data};
use crate::backend::cuda::Kernel;

/// Each may take eight bytes of shared memory.
const MAX_CANDIDATES: i64 = 8192;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Filter {
    pub(crate) temperature: f64,
    pub(crate) top_p: f64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Sampling {
    pub(crate) usual: Filter,
    pub(crate) on_repeat: Filter,
    pub(crate) top_k: i64,
    /// How many frames back a code counts as a repeat.
    pub(crate) window: i64,
}

/// What the rows' draws depend on, and where their codes go.
pub(crate) struct Draws {
    /// Of 32 bits. With a frame, a draw and a candidate, it gives a random number.
    pub(crate) seeds: Tensor,
    /// The frame that each row is making.
    pub(crate) frames: Tensor,
    /// Rows × frames × books.
    pub(crate) codes: Tensor,
    /// Numbers to use instead: rows × frames × draws × candidates.
    pub(crate) noise: Option<Tensor>,
}

/// The table is `size` × `width`.
pub(super) fn choose_kernel(
    kind: Kind,
    candidates: i64,
    books: i64,
    (size, width): (i64, i64),
) -> Option<Kernel> {
    let mut kernel = kernel(kind, "choose", &[include_str!("choose.cu")], 256);
    kernel.constants.extend([
        ("COUNT", candidates),
        ("BOOKS", books),
        ("SIZE", size),
        ("WIDTH", width),
    ]);
    kernel.shared_bytes = 8 * candidates as i32;
    (candidates <= MAX_CANDIDATES && width % 8 == 0).then_some(kernel)
}

/// The rows' frames must lie within their codes.
pub(crate) fn choose(
    backend: Backend,
    sampling: Sampling,
    (logits, candidates): (&Tensor, i64),
    book: i64,
    draws: &Draws,
    table: &Tensor,
) -> Option<Tensor> {
    let (gpu, kind, (size, width)) = (backend.fused()?, backend.kind, table.size2().ok()?);
    let ((rows, capacity, books), pitch) = (draws.codes.size3().ok()?, logits.size()[1]);
    let (kernel, next) =
        (choose_kernel(kind, candidates, books, (size, width))?, backend.empty(&[rows, width]));
    assert!(candidates <= pitch.min(size + 1) && book < books);
    let tensors = [
        shaped(logits, kind, &[rows, pitch]),
        shaped(&draws.seeds, Kind::Int64, &[rows]),
        shaped(&draws.frames, Kind::Int64, &[rows]),
        shaped(&draws.codes, Kind::Int64, &[rows, capacity, books]),
        shaped(table, kind, &[size, width]),
        Data(&next),
        optional(draws.noise.as_ref(), Kind::Float, &[rows, capacity, books + 1, size + 1]),
    ];
    let Sampling { usual, on_repeat, top_k, window } = sampling;
    let floats = [usual.temperature, usual.top_p, on_repeat.temperature, on_repeat.top_p].map(bits);
    let numbers =
        [size + 1, pitch, capacity, book, top_k.min(candidates), window].into_iter().chain(floats);
    kernel.launch(
        gpu,
        [rows, 1, 1],
        &Vec::from_iter(tensors.into_iter().chain(numbers.map(Number))),
    );
    Some(next)
}
