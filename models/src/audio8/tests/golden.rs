//! Holds the tiny checkpoint to every tensor that upstream made with it.
//!
//! Rounding to half precision changes which codes win, so there the model is fed upstream's codes.

use super::*;
use crate::audio8::codec::transform;
use crate::audio8::sampler::Ranked;

use crate::probe::Notes;
use crate::testing::Within::{Largest, Relative};

/// In half precision, twice the errors of an independent bf16 implementation where those are known.
const MODULE: Limit = Limit(Largest(1e-4), Relative(0.05));
const HIDDEN: Limit = Limit(Largest(1e-4), Largest(0.14));
const LOGITS: Limit = Limit(Largest(2e-4), Largest(0.6));
const AUDIO: Limit = Limit(Largest(1e-4), Largest(0.044));
const CHANCES: Limit = Limit(Largest(1e-5), Largest(1e-5));

const FIRST_ID: i64 = 516;
const STOP_ID: i64 = 514;
const STOP: i64 = 128;

/// The first book's codes and then the stop, among all the tokens.
fn candidates() -> Tensor {
    Tensor::from_slice(&Vec::from_iter((FIRST_ID..FIRST_ID + STOP).chain([STOP_ID])))
}

fn number(tensor: &Tensor, index: i64) -> i64 {
    tensor.int64_value(&[index])
}

/// The columns of a row that are not padding, along the first axis.
fn unpadded(golden: &Golden, run: &str, row: i64, columns: Tensor) -> Tensor {
    columns.slice(
        0,
        -golden.get(&format!("{run}.mask")).get(row).sum(None).int64_value(&[]),
        None,
        1,
    )
}

/// Tokens × the token and its codes.
fn prompt(golden: &Golden, run: &str, row: i64) -> Tensor {
    unpadded(golden, run, row, golden.get(&format!("{run}.prompt")).get(row).tr())
}

fn entrants(golden: &Golden, model: &Audio8, run: &str) -> [Entrant; 2] {
    [0, 1].map(|slot| {
        let columns = prompt(golden, run, slot).to(golden.backend.device());
        let (tokens, network) = (columns.select(1, 0), &model.network);
        let is_frame = tokens.ge(FIRST_ID).unsqueeze(1);
        let frames = network.embed_frames(&columns.narrow(1, 1, 10));
        let embedded = frames.where_self(&is_frame, &network.embeddings.index_select(0, &tokens));
        Entrant { slot, embedded, limit: model.settings.limit, seed: 0 }
    })
}

/// Each frame's notes. Where the mode has a graph, they come from that.
fn frames(slots: &mut Slots, mode: Mode, count: i64) -> Vec<Notes> {
    let mut stepper = Stepper::new(mode.is_graphed());
    let mut all = vec![stepper.run(|| slots.step(2))];
    for _ in 1..count {
        let mut notes = stepper.run(|| slots.step(2));
        if mode == Mode::FastAr {
            // Its own graph was captured in the first frame, after a run without one.
            notes.insert(
                "fast_logits".into(),
                all[0]["fast_logits"][9..].iter().map(Tensor::copy).collect(),
            );
        }
        all.push(notes);
    }
    all
}

/// How many frames each row made, and in how many steps.
fn check_codes(golden: &Golden, run: &str, slots: &Slots) -> [(i64, i64); 2] {
    let [codes, tokens, lengths, finished] = ["codes", "tokens", "code_lengths", "finished"]
        .map(|it| golden.get(&format!("{run}.{it}")));
    [0, 1].map(|row| {
        let (progress, length) = (slots.progress(2)[row as usize], number(&lengths, row));
        assert_eq!((progress.frames, progress.is_live), (length, false));
        assert_eq!(length < tokens.size()[0], number(&finished, row) == 1);
        let ours = slots.codes.get(row).narrow(0, 0, length);
        golden.compare(
            &format!("{run}.codes"),
            &ours,
            &codes.get(row).tr().narrow(0, 0, length),
            EQUAL,
        );
        let theirs = tokens.select(1, row).narrow(0, 0, length);
        golden.compare(&format!("{run}.tokens"), &(ours.select(1, 0) + FIRST_ID), &theirs, EQUAL);
        (length, length + number(&finished, row))
    })
}

fn check_prefill(golden: &Golden, run: &str, slots: &Slots, notes: &Notes) {
    let (mut start, layer) = (0, format!("{run}.prefill.layers"));
    for row in 0..2 {
        let width = prompt(golden, run, row).size()[0];
        let modules = ["attention_norm", "attention", "feed_forward"]
            .map(|it| (format!("{layer}.0.{it}"), it, 0));
        let blocks = [0, 1, 2].map(|index| (format!("{layer}.{index}"), "block", index));
        for (name, note, index) in
            [(format!("{run}.embed"), "embed", 0)].into_iter().chain(modules).chain(blocks)
        {
            if golden.has(&name) {
                let theirs = unpadded(golden, run, row, golden.get(&name).get(row));
                golden.compare(&name, &notes[note][index].narrow(0, start, width), &theirs, MODULE);
            }
        }
        let entries = slots
            .cache
            .get(0)
            .narrow(0, 256 * row, width)
            .unflatten(1, [2, 2, -1])
            .narrow(3, 0, 16);
        for (part, name) in
            (0..).zip(["plain.prefill.k0", "plain.prefill.v0"]).filter(|_| run == "plain")
        {
            let theirs = unpadded(golden, run, row, golden.get(name).get(row).transpose(0, 1));
            golden.compare(name, &entries.select(1, part), &theirs, MODULE);
        }
        start += width;
    }
}

fn check_first_frame(golden: &Golden, notes: &Notes) {
    // The fast transformer has two layers, and its first pass two positions.
    let positions = |note: &str, layer: usize| {
        Tensor::cat(
            &Vec::from_iter((0..9).map(|pass| notes[note][2 * pass + layer].view([2, -1, 96]))),
            1,
        )
    };
    golden.check("plain.frame0.fast_layers.0.attention", &positions("attention", 0), MODULE);
    golden.check("plain.frame0.fast_layers.0", &positions("block", 0), MODULE);
    golden.check("plain.frame0.fast_layers.1", &positions("block", 1), MODULE);
    let normed = Vec::from_iter(notes["fast_norm"][..9].iter().map(|it| it.view([2, -1, 96])));
    golden.check("plain.frame0.fast_norm", &Tensor::cat(&normed, 1), MODULE);
}

fn check_greedy_run(golden: &Golden, (mode_name, mode): (&str, Mode), run: &str) {
    let get = |name: &str| golden.get(&format!("{run}.{name}"));
    let count = get("tokens").size()[0];
    let pairs = [("mode", mode_name), ("temperature", "0"), ("max_new_tokens", &count.to_string())];
    let model = tiny(golden.backend, &pairs);
    let entrants = entrants(golden, &model, run);
    let mut slots = match golden.backend.kind {
        Kind::Float => Slots::new(Arc::new(model), 2),
        _ => forced(
            model,
            &get("codes").transpose(1, 2).masked_fill(&get("codes").transpose(1, 2).lt(0), STOP),
        ),
    };
    let ((), notes) = record(|| slots.start(&entrants));
    check_prefill(golden, run, &slots, &notes);
    let all = frames(&mut slots, mode, count);
    for (row, (made, steps)) in (0..).zip(check_codes(golden, run, &slots)) {
        let check =
            |name: &str, steps: i64, ours: &dyn Fn(&Notes) -> Tensor, theirs: Tensor, limit| {
                let ours =
                    Tensor::stack(&Vec::from_iter(all[..steps as usize].iter().map(ours)), 0);
                golden.compare(&format!("{run}.{name}"), &ours, &theirs.narrow(0, 0, steps), limit);
            };
        check(
            "hidden",
            steps,
            &|it| it["hidden"][0].get(row),
            get("hidden").select(1, row),
            HIDDEN,
        );
        let theirs = get("slow_logits").select(1, row);
        let theirs =
            if mode.is_like_upstream() { theirs } else { theirs.index_select(1, &candidates()) };
        let width = theirs.size()[1];
        check(
            "slow_logits",
            steps,
            &|it| it["head"][0].get(row).narrow(0, 0, width),
            theirs,
            LOGITS,
        );
        let fast = |it: &Notes| Tensor::stack(&it["fast_logits"][..9], 1).get(row);
        check("fast_logits", made, &fast, get("fast_logits").select(2, row), LOGITS);
    }
    if run == "plain" {
        check_first_frame(golden, &all[0]);
    }
}

fn check_sampled_run(golden: &Golden, (mode_name, mode): (&str, Mode)) {
    let model = tiny(golden.backend, &[("mode", mode_name), ("max_new_tokens", "24")]);
    let entrants = entrants(golden, &model, "plain");
    let mut slots = Slots::new(Arc::new(model), 2);
    let fast = golden.input("sampled.u_fast").constant_pad_nd([0, 1]);
    let noise = Tensor::cat(&[golden.input("sampled.u_slow"), fast], 1).permute([2, 0, 1, 3]);
    slots.noise = Some(noise.constant_pad_nd([0, 0, 0, 0, 0, 1]).contiguous());
    slots.start(&entrants);
    let all = frames(&mut slots, mode, 24);
    let draws =
        Vec::from_iter(all.iter().map(|it| Tensor::stack(&it["draw"][..2], 0).squeeze_dim(2)));
    let draws = candidates().take(&Tensor::stack(&draws, 0).to(Device::Cpu).to_kind(Kind::Int64));
    for (row, (_, steps)) in (0..).zip(check_codes(golden, "sampled", &slots)) {
        let own = |all: &Tensor| all.select(2, row).narrow(0, 0, steps);
        golden.compare("sampled.draws", &own(&draws), &own(&golden.get("sampled.draws")), EQUAL);
    }
}

fn check_tables_and_filters(golden: &Golden, config: &Config) {
    let full = stack::turns(Config::default().slow(), 64).narrow(0, 2016, 32);
    let codec = stack::turns(config.post(), 64).narrow(0, 0, 140);
    for (name, ours) in [
        ("rope.slow", stack::turns(config.slow(), 16)),
        ("rope.codec", codec),
        ("rope.full_tail", full),
    ] {
        golden.check(name, &ours, Limit(Largest(4e-3), Largest(4e-3)));
        assert!(ours.eq_tensor(&golden.get(name)).mean(Kind::Float).double_value(&[]) >= 0.99);
    }
    let check = |name, logits: Tensor, theirs: Tensor, [temperature, top_p, top_k]: [f64; 3]| {
        let ranked = Ranked::new(&logits.to(golden.backend.device()), top_k as i64);
        let kept = ranked.filtered(Filter { temperature, top_p }).softmax(1, None).to(Device::Cpu);
        let ours = theirs.zeros_like().scatter(1, &ranked.indices.to(Device::Cpu), &kept);
        golden.compare(name, &ours, &theirs, CHANCES);
        assert!(ours.gt(0).equal(&theirs.gt(0)), "{name}");
    };
    for (index, setting) in
        (0..).zip(Vec::<Vec<f64>>::try_from(golden.get("filter.settings")).unwrap())
    {
        let theirs = golden.get("filter.probs").get(index);
        check("filter.probs", golden.get("filter.logits"), theirs, setting.try_into().unwrap());
    }
    let [logits, chances] = ["plain.slow_logits", "plain.slow_probs"]
        .map(|it| golden.get(it).flatten(0, 1).index_select(1, &candidates()));
    check("plain.slow_probs", logits, chances, [0.7, 0.9, 50.0]);
}

fn check_decoder(golden: &Golden, codec: &Codec) {
    let decode = |codes: Tensor| record(|| codec.decode(&mut codec.decoding(), &codes.tr()));
    for row in 0..2 {
        let (wave, notes) = decode(golden.input("dec.codes").get(row));
        golden.compare("dec.audio", &wave, &golden.get("dec.audio").get(row).get(0), AUDIO);
        golden.compare(
            "dec.latent",
            &notes["latent"][0].tr(),
            &golden.get("dec.latent").get(row),
            MODULE,
        );
        let parts = [
            ("quantizer.post_module.layers.0", "block", 0),
            ("quantizer.post_module", "post", 0),
            ("quantizer.upsample.0.0", "pairs", 0),
            ("quantizer.upsample.0", "next", 0),
            ("quantizer.upsample", "next", 1),
            ("decoder.model.1.block.0", "snake", 0),
            ("decoder.model.1.block.1", "resampled", 0),
            ("decoder.model.1.block.2", "unit", 0),
            ("decoder.model.6", "last", 0),
        ];
        if row == 0 {
            parts.iter().for_each(|(name, note, at)| {
                golden.check_signal(&format!("dec.{name}"), &notes[*note][*at], MODULE)
            });
            (0..5).for_each(|at| {
                golden.check_signal(&format!("dec.decoder.model.{at}"), &notes["stage"][at], MODULE)
            });
        }
        let samples = number(&golden.get("plain.audio_lengths"), row);
        let (wave, _) = decode(golden.input("plain.codes").get(row).narrow(1, 0, samples / 2048));
        golden.compare(
            "plain.audio",
            &wave,
            &golden.get("plain.audio").get(row).narrow(0, 0, samples),
            AUDIO,
        );
    }
    let (wave, notes) = decode(golden.input("long.codes").get(0));
    golden.check_signal("long.post", &Tensor::cat(&notes["post"], 0), MODULE);
    golden.check("long.audio_tail", &wave.slice(0, -4096, None, 1).view([1, 1, -1]), AUDIO);
}

fn voice(golden: &Golden, row: i64) -> Vec<f32> {
    let samples = number(&golden.get("enc.audio_lengths"), row);
    golden.get("enc.audio").get(row).get(0).narrow(0, 0, samples).try_into().unwrap()
}

fn check_encoder(golden: &Golden, codec: &Codec) {
    for row in 0..2 {
        let (codes, notes) = record(|| codec.encode(&voice(golden, row)));
        assert_eq!(codes.size()[0], number(&golden.get("enc.code_lengths"), row));
        if golden.backend.kind == Kind::Float {
            let theirs = golden.get("enc.codes").get(row).tr().narrow(0, 0, codes.size()[0]);
            golden.compare("enc.codes", &codes, &theirs, EQUAL);
        }
        let parts = [
            ("encoder.block.1.block.0", "unit", 0),
            ("encoder.block.4.block.4", "stage", 4),
            ("encoder.block.4", "inner", 0),
            ("encoder", "encoder", 0),
            ("quantizer.downsample.0.0", "pairs", 0),
            ("quantizer.downsample.0", "next", 0),
            ("quantizer.downsample", "next", 1),
            ("quantizer.pre_module", "pre", 0),
        ];
        if row == 0 {
            parts.iter().for_each(|(name, note, at)| {
                golden.check_signal(&format!("enc.{name}"), &notes[*note][*at], MODULE)
            });
            (0..4).for_each(|at| {
                golden.check_signal(&format!("enc.encoder.block.{at}"), &notes["stage"][at], MODULE)
            });
        }
    }
    for (name, transformer) in [("encoder", &codec.inner), ("pre", &codec.pre)] {
        let ours = transform(
            transformer,
            golden.input(&format!("window.{name}.in")).get(0).tr().contiguous(),
        );
        golden.check_signal(&format!("window.{name}.out"), &ours.slice(0, -16, None, 1), MODULE);
    }
}

/// Whole requests, whose texts are spelt back from upstream's prompts.
fn check_requests(golden: &Golden, model: Audio8) {
    let (model, tokenizer) = (
        Arc::new(model),
        tokenizers::Tokenizer::from_file(fixture("audio8/tokenizer.json")).unwrap(),
    );
    let request = |run: &str, index: i64| {
        let ids = Vec::<i64>::try_from(prompt(golden, run, index).select(1, 0)).unwrap();
        let spelt =
            tokenizer.decode(&Vec::from_iter(ids.iter().map(|&id| id as u32)), false).unwrap();
        let between = |start, end| Some(spelt.split_once(start)?.1.split_once(end)?.0);
        let (text, said) =
            (between("user\n", "<|im_end|>").unwrap(), between("Text:\n", "\n\nSpeech:"));
        let said = said.map(|said| said.trim_start_matches("<|speaker:0|>"));
        let ours = model.prompter.prompt(text, said.map(|said| (said, 1))).unwrap();
        assert_eq!(
            [ours.head, ours.tail].concat(),
            Vec::from_iter(ids.into_iter().filter(|&id| id < FIRST_ID))
        );
        voiced(
            row(index as u64, text, said.map(|_| voice(golden, index)).unwrap_or_default()),
            said.unwrap_or(""),
        )
    };
    for name in ["plain", "ref"] {
        let rows = vec![request(name, 0), request(name, 1)];
        for (index, chunk) in (0..)
            .zip(run(&mut model.stream(2), rows))
            .filter(|_| golden.backend.kind == Kind::Float)
        {
            let frames = number(&golden.get(&format!("{name}.code_lengths")), index);
            let codes = golden.input(&format!("{name}.codes")).get(index).tr().narrow(0, 0, frames);
            let theirs = model.codec.decode(&mut model.codec.decoding(), &codes);
            // Upstream's run with voices has a lower cap.
            let ours = Tensor::from_slice(&chunk.audio).slice(
                0,
                0,
                (name == "ref").then_some(frames * 2048),
                1,
            );
            golden.compare(name, &ours, &theirs, AUDIO);
        }
    }
}

fn every_tensor_matches(backend: Backend) {
    let golden = Golden::open("audio8", backend);
    for mode in Mode::ALL.into_iter().filter(|(_, mode)| mode.runs_on(backend)) {
        println!("{}", mode.0);
        ["plain", "ref"].into_iter().for_each(|run| check_greedy_run(&golden, mode, run));
        if backend.kind == Kind::Float {
            check_sampled_run(&golden, mode);
        }
    }
    let model = tiny(backend, &[("temperature", "0"), ("max_new_tokens", "12")]);
    check_tables_and_filters(&golden, &model.config);
    check_decoder(&golden, &model.codec);
    check_encoder(&golden, &model.codec);
    check_requests(&golden, model);
    golden.finish(|name| {
        backend.kind != Kind::Float && (name.starts_with("sampled.") || name == "enc.codes")
    });
}

#[test]
fn every_tensor_matches_on_a_cpu() {
    every_tensor_matches(Backend::CPU);
}

#[test]
fn every_tensor_matches_in_bf16_on_a_cpu() {
    every_tensor_matches(Backend { kind: Kind::BFloat16, ..Backend::CPU });
}

#[test]
#[ignore = "needs a GPU"]
fn every_tensor_matches_on_a_gpu() {
    [Kind::Float, Kind::BFloat16, Kind::Half]
        .map(on_gpu)
        .into_iter()
        .for_each(every_tensor_matches);
}
