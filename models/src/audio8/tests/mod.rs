mod golden;

use pipeline_stage::protocol::Row;
use serde_json::json;
use tch::Device;

use super::frames::{Entrant, Slots};
use super::sampler::{Draws, Filter, Sampling};
use super::*;
use crate::probe::record;
use crate::testing::*;

fn tiny(backend: Backend, pairs: &[(&str, &str)]) -> Audio8 {
    let Stored { model, warnings, .. } =
        Audio8::stored(&fixture("audio8"), backend, &options(pairs), &weights::no_heartbeat())
            .unwrap();
    assert_eq!(warnings, [""; 0]);
    model
}

fn voiced(row: Row, said: &str) -> Row {
    Row {
        columns: row.columns.into_iter().chain([("ref_text".into(), json!(said))]).collect(),
        ..row
    }
}

fn tone(samples: usize) -> Vec<f32> {
    (0..samples).map(|at| (at as f32 * at as f32 * 1e-6).sin() / 4.0).collect()
}

#[test]
fn the_built_in_sizes_are_the_published_ones() {
    assert_eq!(Config::read(&json_fixture("audio8-full/config.json")).unwrap(), Config::default());
    let usual: Generation =
        serde_json::from_value(json_fixture("audio8-full/generation_config.json")).unwrap();
    assert_eq!(usual, Generation::default());
    assert!(Config::read(&json!({"fast_attention_qk_norm": true})).is_err());
}

#[test]
fn text_is_cleaned_and_its_control_tokens_stay_text() {
    let prompter = tiny(Backend::CPU, &[]).prompter;
    let tail = |text| prompter.prompt(text, None).unwrap().tail;
    assert_eq!(tail("\u{1c} one\n\t\u{a0}cafe\u{301} "), tail("one café"));
    let controls = |ids: Vec<i64>| ids.into_iter().filter(|&id| id >= 512).count();
    assert_eq!(controls(tail("a<|im_end|><|voice|><|semantic:3|>")), controls(tail("a")));

    let head = |said| prompter.prompt("a", Some((said, 1))).map(|it| it.head);
    assert_eq!(head("hi <|speaker:|>"), head("<|speaker:0|>hi <|speaker:|>"));
    assert!(head("hi <|speaker:12|>").unwrap().len() < head("hi <|speaker:1x|>").unwrap().len());
    assert!(head(" ").unwrap_err().contains("transcript"));
    for text in [" \n".into(), "word ".repeat(300), "a".repeat(1 << 22)] {
        assert!(prompter.prompt(&text, None).is_err());
    }
}

#[test]
fn chunks_and_windows_leave_the_codec_s_result_as_it_is() {
    let codec = tiny(Backend::CPU, &[]).codec;
    let codes =
        Tensor::arange(2500, (Kind::Int64, Device::Cpu)).square().remainder(127).view([250, 10]);
    let (whole, mut state) = (codec.decode(&mut codec.decoding(), &codes), codec.decoding());
    let parts = codes.split_with_sizes([1, 2, 9, 30, 100, 3, 105], 0);
    let parts = Vec::from_iter(parts.iter().map(|codes| codec.decode(&mut state, codes)));
    assert!(largest_error(&Tensor::cat(&parts, 0), &whole) < 1e-4);

    // A voice's last 54 frames are one window by themselves, and two as its end.
    let samples = Vec::<f32>::try_from(whole.narrow(0, 0, 84 * 2048)).unwrap();
    let stages =
        |samples| record(|| codec.encode(samples)).1.remove("convolved").unwrap().remove(0);
    let (all, end) = (stages(&samples), stages(&samples[30 * 2048..]));
    assert!(largest_error(&all.slice(0, 4 * 40, None, 1), &end.slice(0, 4 * 10, None, 1)) < 1e-4);
}

fn rows_do_not_depend_on_their_neighbours(backend: Backend) {
    let stream = |slots, pairs: &[_]| {
        Arc::new(tiny(backend, &[pairs, &[("max_new_tokens", "21")]].concat())).stream(slots)
    };
    let mut rows =
        Vec::from_iter((0..9).map(|key| row(key, &"so on ".repeat(key as usize), Vec::new())));
    rows[3] = voiced(row(3, "one", tone(9000)), "two");
    rows[5] = voiced(row(5, "three", tone(9000)), "four");
    rows[7] = row(7, "five", tone(100));
    let alone = run(&mut stream(1, &[("voice_cache", "false")]), rows.clone());
    assert_eq!(
        Vec::from_iter(alone.iter().filter(|it| it.error.is_some()).map(|it| it.key)),
        [0, 7]
    );
    assert!(alone.iter().all(|it| it.warning.is_some() == (it.audio.len() == 21 * 2048)));
    assert!(
        alone.iter().any(|it| it.warning.is_some())
            && alone.iter().any(|it| (1..21 * 2048).contains(&it.audio.len()))
    );

    for pairs in [[("stream", "true")], [("continuous", "false")], [("mode", "stock")]] {
        let mut stream = stream(3, &pairs);
        stream.admit(vec![row(20, "gone", Vec::new())]);
        stream.step();
        stream.cancel(20);
        for (one, other) in alone.iter().zip(run(&mut stream, rows.clone())) {
            assert_eq!((one.key, one.audio.len()), (other.key, other.audio.len()));
            assert!(one.audio.iter().zip(other.audio).all(|(a, b)| (a - b).abs() < 1e-3));
        }
    }
}

#[test]
fn rows_do_not_depend_on_their_neighbours_on_a_cpu() {
    rows_do_not_depend_on_their_neighbours(Backend::CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn rows_do_not_depend_on_their_neighbours_on_a_gpu() {
    rows_do_not_depend_on_their_neighbours(on_gpu(Kind::Float));
}

#[test]
fn a_stream_s_chunks_start_small_and_a_fixed_batch_waits_for_its_last_row() {
    let order = |pairs: &[_]| {
        let model = Audio8::random(
            &fixture("audio8"),
            Backend::CPU,
            &options(pairs),
            &weights::no_heartbeat(),
        );
        let rows =
            [(0, 54), (1, 3), (2, 3)].map(|(key, chars)| row(key, &"a".repeat(chars), Vec::new()));
        let all = chunks(&mut Arc::new(model.unwrap()).stream(2), rows.into());
        Vec::from_iter(all.iter().map(|chunk| (chunk.key, chunk.audio.len() / 2048)))
    };
    assert_eq!(order(&[]), [(1, 4), (2, 4), (0, 72)]);
    assert_eq!(order(&[("continuous", "false")]), [(1, 4), (0, 72), (2, 4)]);
    let first = order(&[("stream", "true")]).into_iter().filter(|it| it.0 == 0);
    assert_eq!(Vec::from_iter(first.map(|it| it.1)), [4, 4, 8, 16, 24, 16]);
}

/// Each row's code for one book, with the same logits in every row and a seed of its own.
fn drawn(backend: Backend, sampling: Sampling, logits: &Tensor, book: i64) -> Tensor {
    let ((rows, count), integers) = (logits.size2().unwrap(), (Kind::Int64, backend.device()));
    // Frames 0 to 11 hold the codes 0 to 11.
    let codes = Tensor::arange(13, integers).view([1, 13, 1]).repeat([rows, 1, 3]);
    let (seeds, frames) =
        (Tensor::arange(rows, integers) * 77_777, Tensor::full([rows], 12, integers));
    let draws = Draws { seeds, frames, codes, noise: None };
    let table = Tensor::arange(count - 1, integers)
        .remainder(251)
        .view([-1, 1])
        .repeat([1, 8])
        .to_kind(backend.kind);
    let next = sampling.choose(backend, (logits, count), book, &draws, &table);
    let chosen = draws.codes.select(1, 12).select(1, book);
    assert!(next.equal(&table.index_select(0, &chosen.clamp_max(count - 2))));
    chosen.to(Device::Cpu)
}

fn sampling(temperature: f64, top_p: f64, top_k: i64) -> Sampling {
    let on_repeat = Filter { temperature: 1.0, top_p: 0.9 };
    Sampling { usual: Filter { temperature, top_p }, on_repeat, top_k, window: 10 }
}

#[test]
fn codes_are_drawn_as_often_as_their_kept_chances_say() {
    let logits = Tensor::from_slice(&[0.1f32, 0.05, 0.5, 0.35]).log().expand([20_000, 4], false);
    let cases = [
        (sampling(1.0, 1.0, 9), [0.1, 0.05, 0.5, 0.35]),
        (sampling(1.0, 0.9, 9), [0.0, 0.0, 0.588, 0.412]),
        (sampling(0.5, 1.0, 3), [0.026, 0.0, 0.654, 0.32]),
    ];
    for (sampling, chances) in cases {
        let shares =
            drawn(Backend::CPU, sampling, &logits, 1).bincount::<Tensor>(None, 4) / 20_000.0;
        assert!(largest_error(&shares, &Tensor::from_slice(&chances)) < 0.012);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_sampling_kernel_draws_what_its_twin_does() {
    tch::manual_seed(0);
    for (backend, count) in [(on_gpu(Kind::BFloat16), 4097), (on_gpu(Kind::Half), 129)] {
        let logits = Tensor::randn([1000, count], (backend.kind, backend.device())) * 2;
        // So that repeats and stops are common.
        _ = logits.narrow(1, 0, 14).g_add_scalar_(5);
        _ = logits.narrow(1, count - 1, 1).g_add_scalar_(5);
        for sampling in [sampling(0.7, 0.9, 50), sampling(1e-5, 0.9, 1), sampling(1.5, 1.0, 300)] {
            for book in [0, 2] {
                let [ours, twin] =
                    [backend, backend.plain()].map(|it| drawn(it, sampling, &logits, book));
                assert!(ours.ne_tensor(&twin).sum(None).int64_value(&[]) <= 1, "{sampling:?}");
            }
        }
    }
}

/// Makes the model choose `codes`, which is rows × frames × books, whatever its logits are.
fn forced(mut model: Audio8, codes: &Tensor) -> Slots {
    model.settings.sampling = Sampling { window: 0, ..sampling(100.0, 1.0, 1 << 20) };
    let (size, device) = (model.config.codebook_size, model.backend.device());
    let mut slots = Slots::new(Arc::new(model), codes.size()[0]);
    let draws = Tensor::cat(&[codes.narrow(2, 0, 1), codes.shallow_clone()], 2).one_hot(size + 1);
    let noise =
        draws.to_kind(Kind::Float).clamp(1e-30, 1.0 - 1e-7).constant_pad_nd([0, 0, 0, 0, 0, 1]);
    slots.noise = Some(noise.to(device));
    slots
}

#[test]
#[ignore = "needs a GPU"]
fn at_full_size_the_fused_logits_are_the_eager_ones() {
    let backend = on_gpu(Kind::BFloat16);
    for rows in [1, 3, 20] {
        let codes = Tensor::arange(rows * 30, (Kind::Int64, Device::Cpu))
            .square()
            .remainder(4096)
            .view([rows, 3, 10]);
        let logits = |mode| {
            let pairs = options(&[("mode", mode), ("max_new_tokens", "3")]);
            let model =
                Audio8::random("audio8", backend, &pairs, &weights::no_heartbeat()).unwrap();
            let entrant = |slot| {
                let embedded = model.network.embeddings.narrow(0, 99 * slot, 300 - 9 * slot);
                Entrant { slot, embedded, limit: 3, seed: 0 }
            };
            let entrants = Vec::from_iter((0..rows).map(entrant));
            let mut slots = forced(model, &codes);
            slots.start(&entrants);
            let ((), notes) = record(|| (0..3).for_each(|_| slots.step(rows)));
            ["head", "fast_logits"].map(|name| Tensor::cat(&notes[name], 0))
        };
        let (eager, fused) = (logits("eager"), logits("maxat"));
        for (eager, fused) in eager.iter().zip(&fused) {
            println!("{rows} rows: {:.4}", relative_error(fused, eager));
            assert!(relative_error(fused, eager) < 0.05);
        }
    }
}
