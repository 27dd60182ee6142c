use tch::Device;

use super::*;
use crate::backend::cuda::Gpu;
use crate::layers::attention;

const HALVES: [Kind; 2] = [Kind::Half, Kind::BFloat16];
/// Whisper's sizes, from tiny to large, with their heads.
const SIZES: [(i64, i64); 5] = [(384, 6), (512, 8), (768, 12), (1024, 16), (1280, 20)];

#[test]
#[cfg_attr(not(with_cuda), ignore = "this libtorch has no CUDA")]
fn every_kernel_compiles_for_ampere_and_hopper() {
    for (kind, capability, width) in [(Kind::Half, 80, 384), (Kind::BFloat16, 90, 1280)] {
        let others = [
            row_kernel(kind, "thin_linear", width, true),
            row_kernel(kind, "thin_linear", 4 * width, false),
            cached_kernel(kind, 64),
        ];
        let kernels =
            others.map(Option::unwrap).into_iter().chain(memory_kernels(kind, width).unwrap());
        kernels.for_each(|kernel| kernel.compile(capability, None));
    }
}

fn for_each_case(rows: &[i64], test: impl Fn(Backend, i64, i64, i64)) {
    tch::manual_seed(0);
    for kind in HALVES {
        for (width, heads) in SIZES {
            let backend = Backend { gpu: Some(Gpu::describe(0)), kind };
            rows.iter().for_each(|&rows| test(backend, rows, width, heads));
        }
    }
}

fn random(backend: Backend, shape: &[i64]) -> Tensor {
    Tensor::randn(shape, (backend.kind, backend.device()))
}

fn exact(tensor: &Tensor) -> Tensor {
    tensor.to_device_(Device::Cpu, Kind::Float, false, true)
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor) {
    let error = ((exact(actual) - expected).norm() / expected.norm()).double_value(&[]);
    let limit = if actual.kind() == Kind::Half { 1e-3 } else { 8e-3 };
    assert!(error < limit, "{:?} {:?} is off by {error}", actual.kind(), actual.size());
}

/// Every third row is not live, the first excepted.
fn liveness(backend: Backend, rows: i64) -> Tensor {
    Tensor::arange(rows, (Kind::Int64, backend.device())).remainder(3).ne(2)
}

#[test]
#[ignore = "needs a GPU"]
fn row_kernels_match_plain_operations() {
    for_each_case(&[1, 3], |backend, rows, width, _| {
        let [total, addend] = [(); 2].map(|()| random(backend, &[rows, width]) + 3);
        let [scale, shift] = [(); 2].map(|()| random(backend, &[width]));
        let norm = |x: &Tensor| {
            x.layer_norm([width], Some(exact(&scale)), Some(exact(&shift)), 1e-5, false)
        };
        let sum = exact(&total) + exact(&addend);
        let normed = add_layer_norm(backend, &total, Some(&addend), [&scale, &shift]).unwrap();
        assert_close(&normed, &norm(&sum));
        assert_close(&total, &sum);

        let (up, bias) = (random(backend, &[4 * width, width]) / 32, random(backend, &[4 * width]));
        let around = Around::Norm([&scale, &shift], true);
        let wide = thin_linear(backend, &total, [&up, &bias], around).unwrap();
        assert_close(
            &wide,
            &norm(&exact(&total)).linear(&exact(&up), Some(exact(&bias))).gelu("none"),
        );
        let spread = &up * 100;
        assert_close(&gelu(backend, &spread.copy()).unwrap(), &exact(&spread).gelu("none"));
        let down = random(backend, &[width, 4 * width]) / 32;
        let sum = exact(&total) + exact(&wide).linear(&exact(&down), Some(exact(&shift)));
        _ = thin_linear(backend, &wide, [&down, &shift], Around::Total(&total)).unwrap();
        assert_close(&total, &sum);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn products_by_head_match_plain_operations() {
    for_each_case(&[1, 3], |backend, rows, width, heads| {
        let (input, weights) =
            (random(backend, &[rows, width]), random(backend, &[heads, 64, width]) / 8);
        let wide = widen_heads(backend, &input, &weights).unwrap();
        assert_close(
            &wide,
            &exact(&input).view([rows, heads, 64]).transpose(0, 1).bmm(&exact(&weights)),
        );
        let expected =
            exact(&wide).bmm(&exact(&weights).transpose(1, 2)).transpose(0, 1).flatten(1, 2);
        assert_close(&narrow_heads(backend, &wide, &weights).unwrap(), &expected);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cached_attention_matches_its_twin() {
    for_each_case(&[1, 40], |backend, rows, width, heads| {
        let projected = random(backend, &[rows, 3 * width]);
        let (cache, is_live) = (random(backend, &[rows, 100, 2 * width]), liveness(backend, rows));
        let positions = Tensor::arange(rows, (Kind::Int64, backend.device()))
            .multiply_scalar(37)
            .remainder(100);
        let (twin_cache, live) = (exact(&cache), exact(&is_live));
        let on_host = positions.to(Device::Cpu);
        let expected = attention::plain_cached(&exact(&projected), &twin_cache, heads, &on_host);
        let actual = cached_attention(backend, &projected, &cache, heads, [&positions, &is_live]);
        assert_close(&actual.unwrap(), &(expected * live.unsqueeze(1)));
        assert!(exact(&cache.get(0)).equal(&twin_cache.get(0)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memory_attention_matches_its_twin() {
    for_each_case(&[1, 7, 140], |backend, rows, width, heads| {
        let queries = random(backend, &[heads, rows, width]) / 8;
        let (memory, is_live) = (random(backend, &[rows, 1500, width]), liveness(backend, rows));
        let expected = attention::plain_memory(&exact(&queries), &exact(&memory));
        let actual = memory_attention(backend, &queries, &memory, &is_live).unwrap();
        assert_close(&actual, &(expected * exact(&is_live).unsqueeze(1)));
    });
}
