//! Holds the tiny checkpoint to every tensor that upstream made with it.

use super::*;
use crate::generate::RowGenerator;
use crate::layers::causal_attention::{Places, Run};
use crate::layers::streaming::FRESH;
use crate::probe::{Notes, record};
use crate::testing::Within::OfPeak;
use crate::vibevoice::head::Head;
use crate::vibevoice::solver::Schedule;

/// In half precision, about three times the errors of an independent bf16 implementation.
const MODULE: Limit = Limit(OfPeak(2e-5), OfPeak(5e-2));
const HEAD: Limit = Limit(OfPeak(1e-4), OfPeak(5e-2));
const GENERATED: Limit = Limit(OfPeak(2e-4), OfPeak(0.15));
const LOUDNESS: Limit = Limit(OfPeak(1e-5), OfPeak(1e-5));

const STOP_ID: i64 = 397;
const FRAME_ID: i64 = 400;
/// Each row's, among the three.
const VOICES: [&[i64]; 2] = [&[0, 1], &[2]];

fn check_codecs(golden: &Golden, network: &Network) {
    for name in ["0", "1", "2", "spike"] {
        let (_, notes) =
            record(|| network.encode_voice(&golden.input(&format!("voice.{name}.raw"))));
        golden.check(&format!("voice.{name}.normalized"), &notes["normalized"][0], LOUDNESS);
    }
    let check_stages = |name: &str, notes: &Notes| {
        for (part, stage) in
            ["resample", "stage"].into_iter().flat_map(|it| (0..5).map(move |stage| (it, stage)))
        {
            golden.check_signal(&format!("{name}.{part}.{stage}"), &notes[part][stage], MODULE);
        }
    };
    let (mean, notes) =
        record(|| network.voice_encoder.whole(&golden.input("enc.in").unsqueeze(1)));
    check_stages("enc", &notes);
    golden.check("enc.out", &mean, MODULE);

    let streamed = |codec: &codec::Codec, frames: Tensor| {
        let (pasts, phases) = (codec.pasts(1), golden.backend.upload_slice(&[FRESH, 0, 1]));
        Tensor::cat(
            &[0, 1, 2]
                .map(|frame| codec.next(&frames.get(frame), &pasts, &phases.narrow(0, frame, 1))),
            0,
        )
    };
    let (audio, notes) = record(|| streamed(&network.decoder, golden.input("dec.in").unsqueeze(1)));
    check_stages("dec", &notes);
    golden.check("dec.out", &audio.squeeze_dim(1), MODULE);
    golden.check(
        "sem.out",
        &streamed(&network.listener, golden.input("dec.out").view([3, -1, 1])),
        MODULE,
    );
    for (name, connector) in [("acoustic", &network.acoustic), ("semantic", &network.semantic)] {
        golden.check(
            &format!("conn.{name}.out"),
            &connector.forward(&golden.input(&format!("conn.{name}.in"))),
            MODULE,
        );
    }
}

fn check_language(golden: &Golden, Network { embeddings, language, .. }: &Network) {
    let places = Places::of_runs(golden.backend, vec![Run { base: 0, positions: 0..13 }]);
    let input = embeddings.index_select(0, &golden.input("lm.ids"));
    let (mut total, notes) = record(|| language.forward(input, &language.cache(13), &places));
    golden.check("lm.attn.0", &notes["attention"][0], MODULE);
    (0..2).for_each(|layer| {
        golden.check(&format!("lm.layer.{layer}"), &notes["block"][layer], MODULE)
    });
    golden.check("lm.out", &language.norm.of_total(&mut total), MODULE);
}

fn check_head(golden: &Golden, config: &Config) {
    let (backend, heartbeat, times) =
        (golden.backend, weights::no_heartbeat(), golden.get("head.t"));
    let half = |name| golden.input(name).to_kind(backend.kind);
    let files = NAMES.open(&fixture("vibevoice"), &heartbeat).unwrap();
    let build = |weights: &Weights<'_>| {
        Head::new(
            &weights.under("model.prediction_head"),
            config,
            &Schedule::new(1000, 3),
            &times,
            1.0,
        )
    };
    let ((head, _), notes) =
        record(|| Checkpoint::open(&files).unwrap().load(backend, &heartbeat, build).unwrap());
    golden.check("head.t_embed", &notes["t_embed"][0], HEAD);
    // Each row has a timestep of its own.
    let modulation = head.modulations(&half("head.cond")).diagonal(0, 0, 1).tr().contiguous();
    let (velocity, notes) = record(|| head.velocity(&half("head.x"), &modulation));
    (0..2).for_each(|layer| {
        golden.check(&format!("head.layer.{layer}"), &notes["head_layer"][layer], HEAD)
    });
    golden.check("head.out", &velocity, HEAD);

    for steps in [20, 10] {
        let (Schedule { timesteps, levels }, name) =
            (Schedule::new(1000, steps), |it| format!("solver.{steps}.{it}"));
        golden.check(&name("timesteps"), &Tensor::from_slice(&timesteps), EQUAL);
        let ratios = Tensor::from_slice(&Vec::from_iter(
            levels.iter().map(|[signal, noise]| noise / signal),
        ));
        let shares = &ratios / golden.get(&name("sigmas")).narrow(0, 0, steps);
        golden.compare(&name("sigmas"), &shares, &shares.ones_like(), Limit(HEAD.0, HEAD.0));
        let (model, hidden) = (
            tiny(backend, &[("ddpm_steps", &steps.to_string())]),
            Tensor::cat(&[half("solver.pos"), half("solver.neg")], 0),
        );
        let (_, notes) =
            record(|| model.network.head.sample(&hidden, &golden.input("solver.noise")));
        let [with, without] = Tensor::stack(&notes["velocity"], 0).chunk(2, 1).try_into().unwrap();
        golden.check(&name("v"), &without.lerp(&with, 1.3), HEAD);
        golden.check(&name("x"), &Tensor::stack(&notes["solved"], 0), HEAD);
    }
}

/// A row's task, with upstream's noise.
fn task(golden: &Golden, speaker: &mut Speaker, run: &str, row: usize) -> speaker::Task {
    let cases = json_fixture("vibevoice/cases.json");
    let voices = VOICES[row]
        .iter()
        .map(|voice| golden.get(&format!("voice.{voice}.raw")).try_into().unwrap());
    let script = cases["generation"]["scripts"][row].as_str().unwrap();
    let mut task = speaker.open(with_voices(row as u64, script, &Vec::from_iter(voices))).unwrap();
    for (noise, &voice) in task.voice_noise.iter_mut().zip(VOICES[row]) {
        let [gain, each, mask] =
            [&format!("{run}.voice_gain"), &format!("{run}.voice_noise"), "prompt.speech_masks"]
                .map(|it| golden.get(it).get(voice));
        assert_eq!(mask.sum(None).int64_value(&[]), noise.size()[0]);
        *noise = each.narrow(0, 0, noise.size()[0]) * gain;
    }
    let noise = golden.get(&format!("{run}.{row}.noise"));
    task.noise.narrow(0, 0, noise.size()[0]).copy_(&noise);

    let own = |name| {
        golden
            .get(name)
            .get(row as i64)
            .masked_select(&golden.get("prompt.attention_mask").get(row as i64).ne(0))
    };
    let ids = Tensor::from_slice(&task.prompt.ids);
    golden.compare("prompt.input_ids", &ids, &own("prompt.input_ids"), EQUAL);
    golden.compare(
        "prompt.speech_input_mask",
        &ids.eq(FRAME_ID),
        &own("prompt.speech_input_mask"),
        EQUAL,
    );
    task
}

/// In half precision even the free run's tokens are forced.
fn check_run(golden: &Golden, run: &str, rows: &[usize]) {
    let model =
        tiny(golden.backend, &[("length_factor", if run == "free" { "0.125" } else { "2" })]);
    let (mut speaker, count) = (Speaker::new(Arc::clone(&model), rows.len()), rows.len() as i64);
    let (mut entrants, mut voice_notes) = (Vec::new(), Vec::new());
    for (slot, &row) in (0..).zip(rows) {
        let mut task = task(golden, &mut speaker, run, row);
        let (entrant, notes) = record(|| speaker.entrant(slot, &mut task));
        entrants.push(entrant);
        voice_notes.push(notes);
    }
    let (slots, tokens) = (
        &mut speaker.slots,
        Vec::from_iter(rows.iter().map(|row| golden.input(&format!("{run}.{row}.tokens")))),
    );
    let ((), prefill) = record(|| slots.start(&entrants));
    let script = Tensor::pad_sequence(&tokens, false, STOP_ID as f64, "right") - STOP_ID;
    let is_forced = run == "gen" || golden.backend.kind != Kind::Float;
    slots.forced = is_forced.then(|| script.get(0).copy());

    let (mut stepper, mut steps) = (Stepper::new(model.network.language.is_fused()), Vec::new());
    for step in 0..script.size()[0] {
        slots.forced.iter_mut().for_each(|forced| forced.copy_(&script.get(step)));
        let notes = stepper.run(|| slots.step(count));
        steps.push((notes, slots.snapshot(count).wait()));
    }
    let mut prompts = prefill["prompt_hidden"][0]
        .split_with_sizes(Vec::from_iter(entrants.iter().map(|it| it.embedded.size()[0] - 1)), 0)
        .into_iter();
    for (slot, row) in (0..).zip(rows) {
        let (name, own) = (|it: &str| format!("{run}.{row}.{it}"), &tokens[slot as usize]);
        let (taken, spoke) = (&steps[..own.numel()], own.eq(FRAME_ID).nonzero().squeeze_dim(1));
        let all = |note: &str, slot| {
            Tensor::stack(&Vec::from_iter(taken.iter().map(|it| it.0[note][0].get(slot))), 0)
        };
        golden.check(&name("tokens"), &(all("token", slot) + STOP_ID), EQUAL);
        golden.check(&name("logits"), &all("logits", slot), GENERATED);
        let audio = Tensor::stack(&Vec::from_iter(taken.iter().map(|it| it.1.1.get(slot))), 0)
            .to(spoke.device());
        golden.check(&name("audio"), &audio.index_select(0, &spoke).flatten(0, 1), GENERATED);
        let by_frame = [
            ("latent", "latent", slot),
            ("semantic", "semantic", slot),
            ("next_embed", "next_embed", slot),
            ("neg_hidden", "hidden", count + slot),
        ];
        for (theirs, note, slot) in by_frame.into_iter().filter(|it| golden.has(&name(it.0))) {
            golden.check(&name(theirs), &all(note, slot).index_select(0, &spoke), GENERATED);
        }
        let ends = Vec::from_iter(taken.iter().rev().take(2).map(|it| it.1.0[slot as usize]));
        assert_eq!(
            (ends[1].is_live, ends[0].is_live, ends[0].frames),
            (true, false, spoke.size()[0])
        );
        assert_eq!(ends[0].has_stopped, own.int64_value(&[-1]) == STOP_ID);
        if run == "gen" {
            golden.check(&name("hidden"), &all("hidden", slot), GENERATED);
            golden.check(&name("prompt_embeds"), &entrants[slot as usize].embedded, MODULE);
            let hidden =
                Tensor::cat(&[prompts.next().unwrap(), all("hidden", slot).narrow(0, 0, 1)], 0);
            golden.check(&name("prompt_hidden"), &hidden, MODULE);
            for (note, (index, &voice)) in ["voice_mean", "voice_feat"]
                .into_iter()
                .flat_map(|it| VOICES[*row].iter().enumerate().map(move |voice| (it, voice)))
            {
                let ours = &voice_notes[slot as usize][note][index];
                golden.compare(
                    note,
                    ours,
                    &golden.get(&format!("gen.{note}")).get(voice).narrow(0, 0, ours.size()[0]),
                    MODULE,
                );
            }
        }
    }
}

fn every_tensor_matches(backend: Backend) {
    let (golden, model) = (Golden::open("vibevoice", backend), tiny(backend, &[]));
    assert_eq!(
        model.network.language.is_fused(),
        backend.gpu.is_some() && backend.kind != Kind::Float
    );
    check_codecs(&golden, &model.network);
    check_language(&golden, &model.network);
    check_head(&golden, &model.config);
    for run in ["gen", "free"] {
        [&[0, 1][..], &[0], &[1]].into_iter().for_each(|rows| check_run(&golden, run, rows));
    }
    golden.finish(|_| false);
}

#[test]
fn every_tensor_matches_on_a_cpu() {
    [Kind::Float, Kind::BFloat16]
        .into_iter()
        .for_each(|kind| every_tensor_matches(Backend { kind, ..Backend::CPU }));
}

#[test]
#[ignore = "needs a GPU"]
fn every_tensor_matches_on_a_gpu() {
    [Kind::Float, Kind::BFloat16, Kind::Half]
        .map(on_gpu)
        .into_iter()
        .for_each(every_tensor_matches);
}
