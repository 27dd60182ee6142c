//! Holds the tiny checkpoint to every tensor that upstream made with it.

use super::*;
use crate::backend::Graphs;
use crate::irodori::guidance::Conditions;
use crate::irodori::sampler::Sampler;
use crate::layers::joint_attention::spans;
use crate::probe::record;
use crate::rows::noise;
use crate::testing::Within::{Largest, Relative};

/// The largest difference in f32, and the relative error in half precision. The latter are three
/// times those of upstream's own bf16, for one pass, for the decoder and for a whole sampling.
const EXACT: Limit = Limit(Largest(1e-6), Relative(1e-6));
const CONDITION: Limit = Limit(Largest(5e-5), Relative(0.027));
const PASS: Limit = Limit(Largest(2e-4), Relative(0.027));
const ENCODER: Limit = Limit(Largest(5e-5), Relative(0.06));
const DECODER: Limit = Limit(Largest(2e-5), Relative(0.06));
const SAMPLED: Limit = Limit(Largest(2e-4), Relative(0.096));
/// The errors of a sampling and of the decoder add up.
const SPOKEN: Limit = Limit(Largest(2e-4), Relative(0.156));

const FRAMES: (&str, &str) = ("forced_length", "23");

/// The rows of a request that are not masked.
fn valid(golden: &Golden, name: &str, request: i64, mask: &str) -> Tensor {
    golden.get(name).get(request).narrow(
        0,
        0,
        golden.get(mask).get(request).sum(None).int64_value(&[]),
    )
}

fn text_ids(golden: &Golden, request: i64) -> Vec<i64> {
    valid(golden, "in.text_ids", request, "in.text_mask").try_into().unwrap()
}

fn contexts(golden: &Golden, model: &Irodori, has_voice: bool) -> Vec<(Tensor, Option<Tensor>)> {
    let hear = |request| {
        let latent = valid(golden, "ref.latent", request, "in.ref_mask");
        has_voice.then(|| model.network.hear(&latent.to(golden.backend.device())))
    };
    let texts =
        model.network.read(&[&text_ids(golden, 0), &text_ids(golden, 1)], &mut Graphs::default());
    texts.into_iter().zip([0, 1].map(hear)).collect()
}

fn trajectory(golden: &Golden, model: &Irodori, has_voice: bool) -> Tensor {
    let mut sampler =
        Sampler::new(model, &golden.get("in.noise"), &contexts(golden, model, has_voice));
    let (mut graphs, mut all) = (Graphs::default(), vec![sampler.latents.shallow_clone()]);
    while !sampler.is_done(model) {
        sampler.step(model, &mut graphs);
        all.push(sampler.latents.shallow_clone());
    }
    Tensor::stack(&all, 0).to(Device::Cpu)
}

fn check_codec_encoder(golden: &Golden, model: &Irodori) {
    for clip in 0..2 {
        let samples =
            Vec::try_from(golden.get(&format!("in.ref_wav.{clip}")).flatten(0, 2)).unwrap();
        let (mean, notes) = record(|| model.codec.encode(&samples));
        let moments = &notes["moments"][0].to(Device::Cpu);
        golden.check_signal(&format!("enc{clip}.quantizer.in_proj"), moments, ENCODER);
        // Upstream's first release draws from the distribution whose mean we take.
        let deviation = moments.narrow(1, 10, 10).softplus() + 1e-4;
        let drawn = mean.to(Device::Cpu)
            + deviation * golden.get(&format!("in.ref_eps.{clip}")).get(0).tr();
        golden.compare(
            "ref.latent",
            &drawn,
            &valid(golden, "ref.latent", clip, "in.ref_mask"),
            ENCODER,
        );
        if clip == 0 {
            golden.check_signal("enc0.encoder.block.1.block.0", &notes["unit"][0], ENCODER);
            for (stage, ours) in notes["stage"].iter().enumerate().skip(2) {
                golden.check_signal(&format!("enc0.encoder.block.{stage}"), ours, ENCODER);
            }
            golden.check_signal("enc0.encoder", &notes["inner"][0], ENCODER);
        }
    }
}

fn check_codec_decoder(golden: &Golden, model: &Irodori) {
    let (wave, notes) = record(|| model.codec.decode(&golden.input("in.dec_latent").get(0), 3840));
    golden.check_signal("dec.quantizer.out_proj", &notes["inner"][0], DECODER);
    for (index, stage) in notes["stage"].iter().enumerate() {
        golden.check_signal(&format!("dec.decoder.model.{index}"), stage, DECODER);
    }
    for (part, note) in [(0, "snake"), (1, "resampled"), (4, "unit")] {
        golden.check_signal(&format!("dec.decoder.model.1.block.{part}"), &notes[note][0], DECODER);
    }
    golden.check("dec.wave", &wave.view([1, 1, -1]), DECODER);
}

fn check_conditions(golden: &Golden, model: &Irodori) {
    let (ids, network) = ([text_ids(golden, 0), text_ids(golden, 1)], &model.network);
    let (texts, text_notes) = record(|| network.read(&[&ids[0], &ids[1]], &mut Graphs::default()));
    for request in 0..2 {
        let latent =
            valid(golden, "ref.latent", request, "in.ref_mask").to(golden.backend.device());
        let (speaker, speaker_notes) = record(|| network.hear(&latent));
        for (part, mask, context, notes, start) in [
            ("text", "in.text_mask", &texts[request as usize], &text_notes, 32 * request),
            ("speaker", "in.ref_mask", &speaker, &speaker_notes, 0),
        ] {
            let check = |name: String, actual: Tensor| {
                golden.compare(&name, &actual, &valid(golden, &name, request, mask), CONDITION);
            };
            let own = |note: &Tensor| note.narrow(0, start, context.size()[0]);
            for (suffix, note) in [(".attention", "attention"), (".mlp", "mlp"), ("", "block")] {
                check(format!("cond.{part}_encoder.blocks.0{suffix}"), own(&notes[note][0]));
            }
            check(format!("cond.{part}_norm"), own(&notes["encoded"][0]));
            let first_layer = context.select(1, 0).unflatten(2, [4, -1]).narrow(3, 0, 12);
            check(format!("cond.blocks.0.k_{part}"), first_layer.select(1, 0));
            check(format!("cond.blocks.0.v_{part}"), first_layer.select(1, 1));
        }
    }
}

fn check_dit(golden: &Golden, model: &Irodori) {
    let (times, heartbeat) = (Vec::try_from(golden.get("in.t")).unwrap(), weights::no_heartbeat());
    let files = NAMES.open(&fixture("irodori"), &heartbeat).unwrap();
    let build = |weights: &Weights<'_>| modulation::table(weights, &model.config, &times);
    let ((table, _), notes) = record(|| {
        Checkpoint::open(&files).unwrap().load(golden.backend, &heartbeat, build).unwrap()
    });
    for name in ["time_embedding", "cond_module"] {
        golden.check(&format!("dit.{name}"), &notes[name][0], PASS);
    }
    for (request, (text, speaker)) in (0..).zip(contexts(golden, model, true)) {
        let check = |name: &str, actual: &Tensor| {
            golden.compare(name, actual, &golden.get(name).get(request), PASS);
        };
        let speaker = speaker.unwrap();
        let conditions = Conditions { start: 0, text: text.size()[0], speaker: speaker.size()[0] };
        let branches = [[true, true], [true, false], [false, true], [false, false]];
        let spans = spans(golden.backend, branches.into_iter().map(|it| (23, conditions.rows(it))));
        let (latents, context) = (
            golden.input("in.noise").get(request).repeat([4, 1, 1]),
            Tensor::cat(&[text, speaker], 0),
        );
        let (velocities, notes) =
            record(|| model.network.dit.forward(&latents, &table.get(request), &context, &spans));
        for (index, name) in (0..).zip(["ref", "noref", "notext", "neither"]) {
            check(&format!("dit.v.{name}"), &velocities.get(index));
        }
        let noted = |name: &str, index: usize| notes[name][index].narrow(0, 0, 23);
        check("dit.in_proj", &noted("in_proj", 0));
        (0..3).for_each(|layer| check(&format!("dit.blocks.{layer}"), &noted("block", layer)));
        for (index, site) in ["attention", "mlp"].into_iter().enumerate() {
            let gate = table.get(request).get(0).get(index as i64).narrow(0, 2, 1);
            check(&format!("dit.blocks.0.{site}_adaln.gate"), &gate);
            check(&format!("dit.blocks.0.{site}_adaln.h"), &noted("modulated", index));
            check(&format!("dit.blocks.0.{site}"), &noted(site, 0));
        }
    }
}

fn check_sampling(golden: &Golden, model: &Irodori) {
    golden.check("in.noise", &noise(42, &[2, 23, 10]), EXACT);
    golden.check(
        "sample.schedule",
        &Tensor::from_slice(&model.times),
        Limit(Largest(2e-7), Relative(2e-7)),
    );
    for (name, has_voice) in [("noref", false), ("ref", true)] {
        let trajectory = trajectory(golden, model, has_voice);
        golden.check(&format!("sample.{name}.trajectory"), &trajectory, SAMPLED);
        golden.check(&format!("sample.{name}.latent"), &trajectory.get(30), SAMPLED);
        let latents = trajectory.get(30).to(golden.backend.device());
        let waves = [0, 1].map(|request| model.codec.decode(&latents.get(request), 44160));
        golden.check(
            &format!("sample.{name}.wave"),
            &Tensor::stack(&waves, 0).unsqueeze(1),
            SPOKEN,
        );
    }
    let variants: [(&str, &[_]); 6] = [
        ("unguided", &[("text_guidance", "0"), ("speaker_guidance", "0")]),
        ("joint", &[("guidance_mode", "joint"), ("text_guidance", "2")]),
        ("alternating", &[("guidance_mode", "alternating")]),
        ("window", &[("text_guidance", "0"), ("guidance_min_t", "0.2"), ("guidance_max_t", "0.8")]),
        ("rescale", &[("truncation_factor", "0.8"), ("rescale_k", "1.2"), ("rescale_sigma", "3")]),
        (
            "speaker_kv",
            &[
                ("speaker_kv_scale", "1.5"),
                ("speaker_kv_min_t", "0.7"),
                ("speaker_kv_max_layers", "2"),
            ],
        ),
    ];
    for (name, pairs) in variants {
        let model = tiny(golden.backend, &[pairs, &[FRAMES, ("steps", "8")]].concat());
        golden.check(
            &format!("sample.option.{name}"),
            &trajectory(golden, &model, true).get(8),
            SAMPLED,
        );
    }
    let points = Moments::of(&golden.input("in.trim_latents"));
    let points = Vec::from_iter(points.iter().map(|it| it.flat_from() as i64));
    golden.check("trim.point", &Tensor::from_slice(&points), EXACT);
}

/// A whole request, from its text. That is spelt back from the ids that upstream gave it.
fn check_request(golden: &Golden) {
    let vocabulary = &json_fixture("irodori/tokenizer.json")["model"]["vocab"];
    let spell = |ids: &[i64]| {
        let piece = |&id: &i64| match id {
            8..264 => vec![(id - 8) as u8],
            _ => vocabulary[id as usize][0].as_str().unwrap().replace('▁', "").into_bytes(),
        };
        String::from_utf8(ids[1..].iter().flat_map(piece).collect()).unwrap()
    };
    let model = tiny(golden.backend, &[("seconds", "0.3"), ("steps", "30")]);
    for ids in [text_ids(golden, 0), text_ids(golden, 1)] {
        assert_eq!(model.vocabulary.encode(&spell(&ids)).unwrap().0, ids);
    }
    let ids: Vec<i64> =
        serde_json::from_value(json_fixture("irodori/text_cases.json")["request_ids"].take())
            .unwrap();
    golden.check("request.noise", &noise(2, &[1, 8, 10]), EXACT);
    let mut stream = Stream::new(Arc::new(model), 1);
    // The second time, it runs as graphs throughout.
    for _ in 0..2 {
        let chunks = run(&mut stream, vec![row(2, &spell(&ids), Vec::new())]);
        golden.check("request.wave", &Tensor::from_slice(&chunks[0].audio).unsqueeze(0), SPOKEN);
    }
}

fn every_tensor_matches(backend: Backend) {
    let golden = Golden::open("irodori", backend);
    let model = tiny(backend, &[FRAMES, ("steps", "30")]);
    assert_eq!(model.network.dit.heads.are_fused(backend), backend.kind != Kind::Float);
    check_codec_encoder(&golden, &model);
    check_codec_decoder(&golden, &model);
    check_conditions(&golden, &model);
    check_dit(&golden, &model);
    check_sampling(&golden, &model);
    check_request(&golden);
    golden.finish(|_| false);
}

#[test]
fn every_tensor_matches_on_a_cpu() {
    every_tensor_matches(Backend::CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn every_tensor_matches_on_a_gpu() {
    [Kind::Float, Kind::BFloat16, Kind::Half]
        .map(on_gpu)
        .into_iter()
        .for_each(every_tensor_matches);
}
