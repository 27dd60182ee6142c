//! The kernels of [`crate::layers::causal_attention`].

use tch::{Kind, Tensor};

use super::{blocks, kernel, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{self, Number, Tensor as Data};
use crate::backend::cuda::Kernel;
use crate::layers::causal_attention::{Grouped, Site};

pub(super) const STORE: &str = include_str!("store.cu");
const THREADS: i64 = 256;
const MAX_GROUP: i64 = 8;

/// What a head is padded to, if the kernels can take it.
pub(crate) fn pitch(heads: i64, key_heads: i64, width: i64) -> Option<i64> {
    [64, 128].into_iter().find(|&pitch| width <= pitch && heads / key_heads <= MAX_GROUP)
}

/// Those of `store.cu`.
pub(super) fn constants(heads: Grouped) -> Option<[(&'static str, i64); 5]> {
    (pitch(heads.count, heads.key_count, heads.width) == Some(heads.pitch)).then_some([
        ("HEADS", heads.count),
        ("KEY_HEADS", heads.key_count),
        ("PITCH", heads.pitch),
        ("HEAD_WIDTH", heads.width),
        ("WINDOW", heads.window.unwrap_or(0)),
    ])
}

pub(super) fn causal_kernel(kind: Kind, name: &'static str, heads: Grouped) -> Option<Kernel> {
    let mut kernel = kernel(kind, name, &[STORE, include_str!("causal_attention.cu")], THREADS);
    kernel.constants.extend(constants(heads)?);
    Some(kernel)
}

/// The cache, the bases, the positions, the turns and the ring.
pub(super) fn places<'a>(kind: Kind, site: &Site<'a>, tokens: i64) -> [Argument<'a>; 5] {
    let Site { heads, entries, places, turns } = *site;
    [
        shaped(entries, kind, &[entries.size()[0], heads.entry_width()]),
        shaped(&places.bases, Kind::Int64, &[tokens]),
        shaped(&places.positions, Kind::Int64, &[tokens]),
        shaped(turns, Kind::Float, &[turns.size()[0], heads.pitch / 2, 2]),
        Number(entries.size()[0]),
    ]
}

/// Stores the keys and values, and returns the queries.
pub(crate) fn rotate_and_store(
    backend: Backend,
    projected: &Tensor,
    site: &Site<'_>,
) -> Option<Tensor> {
    let (gpu, kind, tokens) = (backend.fused()?, backend.kind, projected.size()[0]);
    let kernel = causal_kernel(kind, "rotate_and_store", site.heads)?;
    let width = site.heads.query_width() + site.heads.entry_width();
    let queries = backend.empty(&[tokens, site.heads.query_width()]);
    let arguments: Vec<_> = [shaped(projected, kind, &[tokens, width]), Data(&queries)]
        .into_iter()
        .chain(places(kind, site, tokens))
        .chain([Number(tokens)])
        .collect();
    kernel.launch(gpu, [blocks(tokens * width / 2, THREADS), 1, 1], &arguments);
    Some(queries)
}

pub(crate) fn attend(backend: Backend, queries: &Tensor, site: &Site<'_>) -> Option<Tensor> {
    let (gpu, kind, tokens, heads) =
        (backend.fused()?, backend.kind, queries.size()[0], site.heads);
    // With few blocks, each has many warps, so that all the keys are on their way at once.
    let spare = 16 * i64::from(gpu.processors) / (tokens * heads.key_count);
    let useful = site.places.longest().map_or(i64::MAX, |longest| blocks(longest, 16));
    let warps = spare.min(useful).clamp(2, THREADS / 32);
    let kernel = Kernel {
        threads: 32 * warps as u32,
        shared_bytes: (4 * warps * heads.count / heads.key_count * (heads.pitch + 2)) as i32,
        ..causal_kernel(kind, "causal_attention", heads)?
    };
    let ([cache, bases, positions, _, ring], out) =
        (places(kind, site, tokens), queries.empty_like());
    let queries = shaped(queries, kind, &[tokens, heads.query_width()]);
    kernel.launch(
        gpu,
        [tokens, heads.key_count, 1],
        &[queries, cache, bases, positions, Data(&out), ring],
    );
    Some(out)
}
