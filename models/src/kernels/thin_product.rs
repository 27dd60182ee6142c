//! A linear layer for a few rows, fused with an RMS norm before it and with what follows it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tch::{Kind, Tensor};

use super::causal_attention::{STORE, constants, places};
use super::{bits, blocks, by_row, kernel, optional, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{Null, Number};
use crate::backend::cuda::{Gpu, Kernel};
use crate::layers::causal_attention::Site;
use crate::layers::round_up;

pub(crate) const MAX_ROWS: i64 = 8;
const THREADS: i64 = 256;
/// With a norm, the input is kept in registers.
const MAX_NORM_WIDTH: i64 = 4096;

/// How many blocks a layer gives each processor at least, and the kernel's `pace`. Smaller blocks
/// fit sooner beside those of the layers before, but each reads the whole input.
const SETTINGS: [[i64; 2]; 5] = [[1, 100], [1, 0], [1, 125], [2, 0], [2, 150]];
static CHOSEN: AtomicUsize = AtomicUsize::new(0);

/// Keeps the setting with which `measure` is quickest. No result depends on it.
pub(crate) fn tune(mut measure: impl FnMut() -> Duration) {
    let quickest = (0..SETTINGS.len()).min_by_key(|&index| {
        CHOSEN.store(index, Ordering::Relaxed);
        measure()
    });
    CHOSEN.store(quickest.unwrap_or(0), Ordering::Relaxed);
}

/// `rms(input) × gains × (1 + scale) + shift`, all in the input's precision.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub(crate) gains: &'a Tensor,
    pub(crate) epsilon: f64,
    /// A shift and a scale for each row.
    pub(crate) modulation: Option<[&'a Tensor; 2]>,
}

#[derive(Clone, Copy)]
pub(crate) enum Ending<'a> {
    Plain,
    /// To a total, in place, and perhaps times a gate for each row.
    Adds(&'a Tensor, Option<&'a Tensor>),
    SwiGlu,
    Gelu,
    TanhGelu,
    /// As [`super::causal_attention::rotate_and_store`] does.
    Stores(&'a Site<'a>),
}

pub(super) fn thin_kernel(
    kind: Kind,
    width: i64,
    norm: Option<Norm<'_>>,
    ending: Ending<'_>,
) -> Option<Kernel> {
    let mut kernel =
        kernel(kind, "thin_product", &[STORE, include_str!("thin_product.cu")], THREADS + 32);
    let no_heads = [("HEADS", 1), ("KEY_HEADS", 1), ("PITCH", 1), ("HEAD_WIDTH", 1), ("WINDOW", 0)];
    let (number, heads) = match ending {
        Ending::Plain => (0, no_heads),
        Ending::Adds(..) => (1, no_heads),
        Ending::SwiGlu => (2, no_heads),
        Ending::Gelu => (3, no_heads),
        Ending::Stores(site) => (4, constants(site.heads)?),
        Ending::TanhGelu => (5, no_heads),
    };
    kernel.constants.extend(heads.into_iter().chain([
        ("WIDTH", width),
        ("ENDING", number),
        ("NORMALIZES", norm.is_some().into()),
        ("MODULATES", norm.is_some_and(|it| it.modulation.is_some()).into()),
        ("EPSILON_BITS", bits(norm.map_or(0.0, |it| it.epsilon))),
    ]));
    (width % 8 == 0 && (norm.is_none() || width <= MAX_NORM_WIDTH)).then_some(kernel)
}

/// The columns of a block and its shared memory, if that can hold enough of them.
fn share(
    gpu: Gpu,
    parts: i64,
    [rows, width, outputs]: [i64; 3],
    norm: Option<Norm<'_>>,
) -> Option<(i64, i64)> {
    let line_bytes = round_up(2 * width, 128) + 64;
    let halves = 1 + i64::from(norm.is_some_and(|it| it.modulation.is_some()));
    let pair_bytes = 2 * (line_bytes + THREADS / 32 * rows * halves * 4);
    let input_bytes = if norm.is_some() { 0 } else { rows * line_bytes };
    let room = if gpu.has_warpgroups { 160 << 10 } else { 88 << 10 } - input_bytes;
    // A block should read no less of its weights than of its input.
    let (even, fewest) = (blocks(outputs / 2, i64::from(gpu.processors) * parts), blocks(rows, 2));
    let pairs = even.min(room / parts / pair_bytes).max(fewest).min(THREADS / rows);
    (pairs * pair_bytes <= room).then_some((2 * pairs, pairs * pair_bytes + input_bytes))
}

pub(crate) fn product(
    backend: Backend,
    input: &Tensor,
    norm: Option<Norm<'_>>,
    (weight, bias): (&Tensor, Option<&Tensor>),
    ending: Ending<'_>,
) -> Option<Tensor> {
    let (gpu, kind, (rows, width)) = (backend.fused()?, backend.kind, input.size2().ok()?);
    let (outputs, modulation) = (weight.size()[0], norm.and_then(|it| it.modulation));
    (rows <= MAX_ROWS && outputs % 2 == 0).then_some(())?;
    let kernel = thin_kernel(kind, width, norm, ending)?;
    let [parts, pace] = SETTINGS[CHOSEN.load(Ordering::Relaxed)];
    let (columns, bytes) = share(gpu, parts, [rows, width, outputs], norm)?;
    let (out, gate) = match ending {
        Ending::Adds(total, gate) => (total.view([rows, outputs]), gate),
        Ending::SwiGlu => (backend.empty(&[rows, outputs / 2]), None),
        Ending::Stores(site) => (backend.empty(&[rows, site.heads.query_width()]), None),
        Ending::Plain | Ending::Gelu | Ending::TanhGelu => (backend.empty(&[rows, outputs]), None),
    };
    let pitch = modulation.map(|[shift, _]| shift).or(gate).map_or(0, |it| it.stride()[0]);
    let strided = |tensor, width| by_row(tensor, kind, [rows, width], pitch);

    let tensors = [
        shaped(input, kind, &[rows, width]),
        optional(norm.map(|it| it.gains), kind, &[width]),
        strided(modulation.map(|[shift, _]| shift), width),
        strided(modulation.map(|[_, scale]| scale), width),
        shaped(weight, kind, &[outputs, width]),
        optional(bias, kind, &[outputs]),
        strided(gate, outputs),
        shaped(&out, kind, &out.size()),
    ];
    let stored = match ending {
        Ending::Stores(site) => {
            assert_eq!(outputs, site.heads.query_width() + site.heads.entry_width());
            places(kind, site, rows)
        }
        _ => [Null, Null, Null, Null, Null],
    };
    let numbers = [rows, outputs, columns, pitch, pace].map(Number);
    let arguments: Vec<_> = tensors.into_iter().chain(numbers).chain(stored).collect();
    Kernel { shared_bytes: bytes as i32, ..kernel }.launch(
        gpu,
        [blocks(outputs, columns), 1, 1],
        &arguments,
    );
    Some(out)
}
