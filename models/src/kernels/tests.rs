use tch::Device;

use super::thin_product::{Ending, Norm};
use super::*;
use crate::backend::cuda::Gpu;
use crate::layers::causal_attention::{Grouped, Places, Run, Site};
use crate::layers::joint_attention::{self as joint, Heads, Keys};
use crate::layers::{attention, rotary, span_attention as span};

const HALVES: [Kind; 2] = [Kind::Half, Kind::BFloat16];
/// Whisper's sizes, from tiny to large, with their heads.
const SIZES: [(i64, i64); 5] = [(384, 6), (512, 8), (768, 12), (1024, 16), (1280, 20)];

#[test]
#[cfg_attr(not(with_cuda), ignore = "this libtorch has no CUDA")]
fn every_kernel_compiles_for_ampere_and_hopper() {
    for (kind, capability, width) in [(Kind::Half, 80, 384), (Kind::BFloat16, 90, 1280)] {
        let grouped = Grouped { count: 12, key_count: 2, width: 128, pitch: 128, window: Some(9) };
        let any = Tensor::new();
        let norm = Norm { gains: &any, epsilon: 1e-5, modulation: Some([&any; 2]) };
        let others = [
            row_kernel(kind, "thin_linear", width, true),
            row_kernel(kind, "thin_linear", 4 * width, false),
            cached_kernel(kind, 64),
            pointwise::pointwise_kernel(kind, "swiglu", width, (1e-5, capability == 90)),
            streaming::streaming_kernel(
                kind,
                32 * i64::from(capability - 79).min(8),
                Some((30, 1e-5)),
            ),
            causal_attention::causal_kernel(kind, "causal_attention", grouped),
            choose::choose_kernel(kind, 4097, 10, (4096, width)),
            thin_product::thin_kernel(kind, width, Some(norm), Ending::SwiGlu),
            thin_product::thin_kernel(kind, 4 * width, None, Ending::Plain),
            span_attention::span_kernel(
                kind,
                span::Heads { count: 3, pitch: 128, scale: 0.1 },
                511,
            ),
            video::video_kernel(kind, "norm_and_turn", [width, 160, 128], 1e-6),
            waveform::waveform_kernel(
                kind,
                waveform::Shape { taps: 10, stride: 5, steps: 64, channels: 512 },
            ),
            video::video_kernel(Kind::Float, "add_pixel_norm", [96, 4, 8], 1e-12),
        ];
        let heads = Heads { count: 4, width: 64, pitch: 64, rotated: 2, epsilon: 1e-5 };
        let pairs = [memory_kernels(kind, width), joint_attention::joint_kernels(kind, heads)];
        let gpu = Gpu { capability, has_warpgroups: capability == 90, ..Gpu::default() };
        for kernel in
            others.map(Option::unwrap).into_iter().chain(pairs.into_iter().flat_map(Option::unwrap))
        {
            kernel.compile(gpu, None);
        }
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

/// With the GPU's own products, and with those that every GPU has.
fn both_ways(backend: Backend) -> [Backend; 2] {
    [backend, Backend { gpu: backend.gpu.map(|it| Gpu { has_warpgroups: false, ..it }), ..backend }]
}

#[test]
#[ignore = "needs a GPU"]
fn joint_attention_matches_its_twin() {
    for_each_case(&[1, 130, 750], |backend, length, width, count| {
        if ![384, 1280].contains(&width) {
            return;
        }
        let heads = Heads { rotated: count / 2, ..Heads::new(backend, width, count, 1e-5) };
        let each = [(length, 0..0), (length, 3..14), (length / 2 + 1, 14..300), (1, 0..63)];
        let spans = joint::spans(backend, each.into_iter());
        let (projected, context) =
            (random(backend, &[4 * length, 4 * width]), random(backend, &[300, 3, 2, width]));
        let gains = random(backend.exact(), &[2, count, 64]) / 4 + 1;
        let turns = heads.turns(backend, length + 5);
        let keys = Keys { spans: &spans.to(Device::Cpu), context: Some((&exact(&context), 1)) };
        let expected =
            joint::plain(heads, &exact(&projected), [&exact(&gains), &exact(&turns)], keys);
        for backend in both_ways(backend) {
            let keys = Keys { spans: &spans, context: Some((&context, 1)) };
            let actual =
                joint_attention::attend(backend, heads, &projected.copy(), [&gains, &turns], keys);
            assert_close(&actual.unwrap(), &expected);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn pointwise_kernels_match_plain_operations() {
    for_each_case(&[1, 301], |backend, rows, width, _| {
        let width = width + 8;
        let [total, addend] = [(); 2].map(|()| random(backend, &[rows, width]));
        let [gate, scale, shift] = [(); 3].map(|()| random(backend.exact(), &[width]));
        let sum = exact(&total) + exact(&addend) * exact(&gate);
        let rms = &sum * (sum.square().mean_dim(1, true, None) + 0.1).rsqrt();
        let pending = [Some(&addend), Some(&gate)];
        let normed = pointwise::add_rms_norm(
            backend,
            &total,
            pending,
            pointwise::Affine { scale: &scale, shift: Some(&shift), modulation: None },
            0.1,
        );
        assert_close(&normed.unwrap(), &(rms * exact(&scale) + exact(&shift)));
        assert_close(&total, &sum);

        let gated = pointwise::swiglu(backend, &Tensor::cat(&[&total, &addend], 1), false).unwrap();
        assert_close(&gated, &(exact(&total).silu() * exact(&addend)));

        let sum = exact(&total) + exact(&addend) + exact(&shift);
        let parameters = [&shift, &scale, &gate];
        let (bent, kept) =
            pointwise::add_snake(backend, &total, Some(&addend), parameters, true).unwrap();
        assert_close(&bent, &((&sum * exact(&scale)).sin().square() * exact(&gate) + &sum));
        assert_close(&kept.unwrap(), &sum);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn thin_products_match_plain_operations() {
    tch::manual_seed(0);
    let [ours, portable] = both_ways(Backend { gpu: Some(Gpu::describe(0)), kind: Kind::BFloat16 });
    for (backend, rows, width, outputs) in
        [(ours, 1, 896, 9728), (ours, 8, 1536, 17920), (portable, 3, 104, 1002)]
    {
        let (input, weight) =
            (random(backend, &[rows, width]), random(backend, &[outputs, width]) / 32);
        let (gains, bias) = (random(backend, &[width]), random(backend, &[outputs]));
        let [shift, scale] = random(backend, &[rows, 2 * width]).chunk(2, 1).try_into().unwrap();
        let rms = exact(&input)
            * (exact(&input).square().mean_dim(1, true, None) + 0.1).rsqrt()
            * exact(&gains);
        let norm = Norm { gains: &gains, epsilon: 0.1, modulation: None };
        let product = |norm, bias, ending| {
            thin_product::product(backend, &input, norm, (&weight, bias), ending).unwrap()
        };

        let linear = rms.linear(&exact(&weight), Some(exact(&bias)));
        assert_close(&product(Some(norm), Some(&bias), Ending::Gelu), &linear.gelu("none"));
        let halves =
            (rms * (exact(&scale) + 1) + exact(&shift)).matmul(&exact(&weight).tr()).chunk(2, 1);
        let modulated = Norm { modulation: Some([&shift, &scale]), ..norm };
        assert_close(
            &product(Some(modulated), None, Ending::SwiGlu),
            &(halves[0].silu() * &halves[1]),
        );
        let [total, gate] = [(); 2].map(|()| random(backend, &[rows, outputs]));
        let sum = exact(&total) + exact(&gate) * exact(&input).matmul(&exact(&weight).tr());
        assert_close(&product(None, None, Ending::Adds(&total, Some(&gate))), &sum);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn causal_attention_matches_its_twin() {
    tch::manual_seed(0);
    let backend = Backend { gpu: Some(Gpu::describe(0)), kind: Kind::BFloat16 };
    let run = |base, positions| Run { base, positions };
    let several = [vec![run(0, 0..700), run(800, 0..1)], vec![run(0, 700..701), run(800, 1..3)]];
    let ring = [vec![run(0, 0..850)], vec![run(0, 850..1300)]];
    for (sizes, window, passes) in [
        ([14, 2, 64], None, &several),
        ([12, 2, 128], None, &several),
        ([16, 8, 64], Some(128), &ring),
    ] {
        let heads = Grouped::new(backend, sizes, window);
        let entries = random(backend, &[900, heads.entry_width()]) / 0.0;
        let (twin_entries, turns) = (exact(&entries), rotary::turns(1e4, [sizes[2]; 2], 1300));
        for runs in passes {
            let [places, twin_places] =
                [backend, Backend::CPU].map(|it| Places::of_runs(it, runs.clone()));
            let site = Site {
                heads,
                entries: &entries,
                places: &places,
                turns: &turns.to(backend.device()),
            };
            let twin = Site { heads, entries: &twin_entries, places: &twin_places, turns: &turns };
            let projected = random(
                backend,
                &[places.bases.size()[0], heads.query_width() + heads.entry_width()],
            );
            let expected = twin.attend(Backend::CPU, &twin.store(Backend::CPU, &exact(&projected)));
            assert_close(&site.attend(backend, &site.store(backend, &projected)), &expected);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn span_attention_matches_its_twin() {
    for (kind, pitch) in HALVES.into_iter().cycle().zip([32, 64, 96, 128]) {
        let backend = Backend { gpu: Some(Gpu::describe(0)), kind };
        let (heads, lengths) = (span::Heads { count: 3, pitch, scale: 0.1 }, [1, 33, 130, 512]);
        let (rows, width) = (lengths.iter().sum(), heads.width());
        let (projected, queries) =
            (random(backend, &[rows, 3 * width]), random(backend, &[rows, width]));
        let (distances, entries) =
            (random(backend.exact(), &[3, 1023]), random(backend, &[512, 2, 2, width]));
        let both = |backend: Backend, place: fn(&Tensor) -> Tensor| {
            let memory = |len| span::Memory {
                entries: place(&entries).narrow(0, len - 1, 513 - len),
                last_copies: len,
            };
            let within = span::Spans::new(backend, heads, lengths.map(|len| (len, None)));
            let across =
                span::Spans::new(backend, heads, lengths.map(|len| (len, Some(memory(len)))));
            [
                within.attend_within(&place(&projected), None),
                within.attend_within(&place(&projected), Some(&place(&distances))),
                across.attend(&place(&queries), 1),
            ]
        };
        let expected = both(Backend::CPU, exact);
        both(backend, Tensor::shallow_clone)
            .iter()
            .zip(&expected)
            .for_each(|(ours, twin)| assert_close(ours, twin));
    }
}
