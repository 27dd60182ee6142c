//! Our CUDA kernels, compiled at run time. Each function returns `None` where its kernel can't run.
//! Their twins in [`crate::layers`] are the fallback, and the tests' oracle.

pub(crate) mod causal_attention;
pub(crate) mod choose;
pub(crate) mod joint_attention;
pub(crate) mod pointwise;
pub(crate) mod span_attention;
pub(crate) mod streaming;
#[cfg(test)]
mod tests;
pub(crate) mod thin_product;
pub(crate) mod video;
pub(crate) mod waveform;

use tch::{Kind, Tensor};

use crate::backend::Backend;
use crate::backend::cuda::Argument::{self, Null, Number, Tensor as Data};
use crate::backend::cuda::Kernel;

const ROWS: &str = include_str!("rows.cu");
const CACHED_ATTENTION: &str = include_str!("cached_attention.cu");
const MEMORY_ATTENTION: &str = include_str!("memory_attention.cu");

/// A row has a warp's registers, and this many warps make a block.
const WARPS: i64 = 4;
const MAX_WIDTH: i64 = 8192;
/// With more rows, cuBLAS is faster.
const MAX_THIN_ROWS: i64 = 4;
const TILE: i64 = 16;
/// What every GPU since Ampere gives a block, less the kernel's own arrays.
const TILE_BYTES: i64 = 88 << 10;
const MAX_PARTS: i64 = 32;

fn blocks(count: i64, each: i64) -> i64 {
    (count + each - 1) / each
}

/// A float, as a constant that a kernel is compiled with.
fn bits(value: f64) -> i64 {
    (value as f32).to_bits().into()
}

fn kernel(kind: Kind, name: &'static str, sources: &[&'static str], threads: i64) -> Kernel {
    Kernel {
        name,
        sources: [&[include_str!("common.cu"), include_str!("tensor_cores.cu")], sources].concat(),
        constants: vec![("IS_BF16", (kind == Kind::BFloat16).into())],
        threads: threads as u32,
        shared_bytes: 0,
    }
}

fn row_kernel(kind: Kind, name: &'static str, width: i64, normalizes: bool) -> Option<Kernel> {
    let mut kernel = kernel(kind, name, &[ROWS], 32 * WARPS);
    kernel.constants.extend([("WIDTH", width), ("NORMALIZES", normalizes.into())]);
    (width % 8 == 0 && width <= MAX_WIDTH).then_some(kernel)
}

fn cached_kernel(kind: Kind, head_width: i64) -> Option<Kernel> {
    let mut kernel = kernel(kind, "cached_attention", &[CACHED_ATTENTION], 128);
    kernel.constants.push(("HEAD_WIDTH", head_width));
    [32, 64, 128].contains(&head_width).then_some(kernel)
}

/// The attention, and what joins its parts.
fn memory_kernels(kind: Kind, width: i64) -> Option<[Kernel; 2]> {
    let stage_bytes = TILE * (width + 8) * 2;
    let stages = (TILE_BYTES / stage_bytes).min(4);
    let mut kernels = [("memory_attention", 256), ("join_parts", 32)]
        .map(|(name, threads)| kernel(kind, name, &[MEMORY_ATTENTION], threads));
    kernels.iter_mut().for_each(|it| it.constants.extend([("WIDTH", width), ("STAGES", stages)]));
    kernels[0].shared_bytes = (stages * stage_bytes) as i32;
    (width % 128 == 0 && stages >= 2).then_some(kernels)
}

/// An argument that the kernel takes to be of this shape and kind.
#[track_caller]
fn shaped<'a>(tensor: &'a Tensor, kind: Kind, shape: &[i64]) -> Argument<'a> {
    assert_eq!((tensor.kind(), &tensor.size()[..]), (kind, shape));
    Data(tensor)
}

/// An argument whose rows are `pitch` apart.
#[track_caller]
fn by_row(tensor: Option<&Tensor>, kind: Kind, shape: [i64; 2], pitch: i64) -> Argument<'_> {
    tensor.map_or(Null, |tensor| {
        assert_eq!(
            (tensor.kind(), tensor.size(), tensor.stride()),
            (kind, shape.into(), vec![pitch, 1])
        );
        Argument::Strided(tensor)
    })
}

#[track_caller]
fn optional<'a>(tensor: Option<&'a Tensor>, kind: Kind, shape: &[i64]) -> Argument<'a> {
    tensor.map_or(Null, |tensor| shaped(tensor, kind, shape))
}

/// Adds `addend` to `total` in place, and returns the total's layer norm.
pub(crate) fn add_layer_norm(
    backend: Backend,
    total: &Tensor,
    addend: Option<&Tensor>,
    [scale, shift]: [&Tensor; 2],
) -> Option<Tensor> {
    let (gpu, kind, (rows, width)) = (backend.fused()?, backend.kind, total.size2().ok()?);
    let (kernel, out) = (row_kernel(kind, "add_layer_norm", width, true)?, total.empty_like());
    let arguments = [
        shaped(total, kind, &[rows, width]),
        optional(addend, kind, &[rows, width]),
        shaped(scale, kind, &[width]),
        shaped(shift, kind, &[width]),
        Data(&out),
        Number(rows),
    ];
    kernel.launch(gpu, [blocks(rows, WARPS), 1, 1], &arguments);
    Some(out)
}

/// In place. It is exact, unlike the one that cuBLAS would fuse into the product before it.
pub(crate) fn gelu(backend: Backend, values: &Tensor) -> Option<Tensor> {
    const WIDTH: i64 = 512;
    let (gpu, count) = (backend.fused()?, values.numel() as i64);
    let kernel =
        row_kernel(backend.kind, "apply_gelu", WIDTH, false).filter(|_| count % WIDTH == 0)?;
    let (rows, all) = (count / WIDTH, values.view([-1]));
    kernel.launch(
        gpu,
        [blocks(rows, WARPS), 1, 1],
        &[shaped(&all, backend.kind, &[count]), Number(rows)],
    );
    Some(values.shallow_clone())
}

/// What [`thin_linear`] does besides the product.
pub(crate) enum Around<'a> {
    /// A layer norm before it, and perhaps a GELU after.
    Norm([&'a Tensor; 2], bool),
    /// The result is added to this, in place.
    Total(&'a Tensor),
}

pub(crate) fn thin_linear(
    backend: Backend,
    input: &Tensor,
    [weight, bias]: [&Tensor; 2],
    around: Around<'_>,
) -> Option<Tensor> {
    let (gpu, kind, (rows, width)) = (backend.fused()?, backend.kind, input.size2().ok()?);
    let normalizes = matches!(around, Around::Norm(..));
    let kernel =
        row_kernel(kind, "thin_linear", width, normalizes).filter(|_| rows <= MAX_THIN_ROWS)?;
    let outputs = weight.size()[0];
    let ([scale, shift], applies_gelu, out) = match around {
        Around::Norm(norm, gelu) => {
            (norm.map(|it| shaped(it, kind, &[width])), gelu, backend.empty(&[rows, outputs]))
        }
        Around::Total(total) => ([Null, Null], false, total.shallow_clone()),
    };
    let tensors = [
        shaped(input, kind, &[rows, width]),
        scale,
        shift,
        shaped(weight, kind, &[outputs, width]),
        shaped(bias, kind, &[outputs]),
        shaped(&out, kind, &[rows, outputs]),
    ];
    let numbers = [rows, outputs, outputs, applies_gelu.into(), (!normalizes).into()].map(Number);
    kernel.launch(
        gpu,
        [blocks(outputs, WARPS), 1, 1],
        &tensors.into_iter().chain(numbers).collect::<Vec<_>>(),
    );
    Some(out)
}

/// A few rows of heads side by side, each times its own matrix: heads × rows × width.
pub(crate) fn widen_heads(backend: Backend, input: &Tensor, weights: &Tensor) -> Option<Tensor> {
    let (gpu, kind, (heads, head_width, width)) =
        (backend.fused()?, backend.kind, weights.size3().ok()?);
    let rows = input.size()[0];
    let fits = rows <= MAX_THIN_ROWS && head_width == 64 && width % 64 == 0;
    let kernel =
        Kernel { threads: 512, ..row_kernel(kind, "widen_heads", width, false).filter(|_| fits)? };
    let out = backend.empty(&[heads, rows, width]);
    let arguments = [
        shaped(input, kind, &[rows, heads * 64]),
        shaped(weights, kind, &[heads, 64, width]),
        Data(&out),
        Number(rows),
    ];
    kernel.launch(gpu, [width / 64, heads, 1], &arguments);
    Some(out)
}

/// The way back from [`widen_heads`], with the matrices transposed.
pub(crate) fn narrow_heads(backend: Backend, input: &Tensor, weights: &Tensor) -> Option<Tensor> {
    let (gpu, kind, (heads, rows, width)) = (backend.fused()?, backend.kind, input.size3().ok()?);
    let kernel = row_kernel(kind, "thin_linear", width, false).filter(|_| rows <= MAX_THIN_ROWS)?;
    let head_width = weights.size()[1];
    let (outputs, out) = (heads * head_width, backend.empty(&[rows, heads * head_width]));
    let tensors = [
        shaped(input, kind, &[heads, rows, width]),
        Null,
        Null,
        shaped(weights, kind, &[heads, head_width, width]),
        Null,
        Data(&out),
    ];
    let numbers = [rows, outputs, head_width, 0, 0].map(Number);
    kernel.launch(
        gpu,
        [blocks(outputs, WARPS), 1, 1],
        &tensors.into_iter().chain(numbers).collect::<Vec<_>>(),
    );
    Some(out)
}

/// `positions` must lie within the cache. Rows that are not live give zeros.
pub(crate) fn cached_attention(
    backend: Backend,
    projected: &Tensor,
    cache: &Tensor,
    heads: i64,
    [positions, is_live]: [&Tensor; 2],
) -> Option<Tensor> {
    let (gpu, kind, (rows, capacity, both)) = (backend.fused()?, backend.kind, cache.size3().ok()?);
    let width = both / 2 / heads * heads;
    let (kernel, out) = (cached_kernel(kind, width / heads)?, backend.empty(&[rows, width]));
    let arguments = [
        shaped(projected, kind, &[rows, 3 * width]),
        shaped(cache, kind, &[rows, capacity, 2 * width]),
        shaped(positions, Kind::Int64, &[rows]),
        shaped(is_live, Kind::Bool, &[rows]),
        Data(&out),
        Number(capacity),
    ];
    kernel.launch(gpu, [heads, rows, 1], &arguments);
    Some(out)
}

/// `queries` and the result are heads × rows × width. Rows that are not live give zeros.
pub(crate) fn memory_attention(
    backend: Backend,
    queries: &Tensor,
    memory: &Tensor,
    is_live: &Tensor,
) -> Option<Tensor> {
    let (gpu, kind, (rows, length, width)) = (backend.fused()?, backend.kind, memory.size3().ok()?);
    let ([attend, join], heads) = (memory_kernels(kind, width)?, queries.size()[0]);
    // A few rows are cut into parts, so that every processor has two blocks.
    let (tiles, groups) = (blocks(length, TILE), blocks(heads, TILE));
    let wanted = (2 * i64::from(gpu.processors) / (rows * groups)).clamp(1, MAX_PARTS);
    let tiles_each = blocks(tiles, wanted);
    let count = blocks(tiles, tiles_each);
    let floats = |width| {
        (count > 1)
            .then(|| Tensor::empty([rows, heads, count, width], (Kind::Float, memory.device())))
    };
    let (out, parts, log_sums) = (queries.empty_like(), floats(width), floats(1));
    let arguments = [
        shaped(queries, kind, &[heads, rows, width]),
        shaped(memory, kind, &[rows, length, width]),
        shaped(is_live, Kind::Bool, &[rows]),
        Data(&out),
        parts.as_ref().map_or(Null, Data),
        log_sums.as_ref().map_or(Null, Data),
        Number(heads),
        Number(length),
        Number(tiles_each),
    ];
    attend.launch(gpu, [count, rows, groups], &arguments);
    if let Some((parts, log_sums)) = parts.zip(log_sums) {
        let arguments = [Data(&parts), Data(&log_sums), Data(&out), Number(count)];
        join.launch(gpu, [width / 64, heads, rows], &arguments);
    }
    Some(out)
}
