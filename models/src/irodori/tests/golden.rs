//! Holds the tiny checkpoint to every tensor that upstream made with it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::backend::Graphs;
use crate::irodori::guidance::Conditions;
use crate::irodori::sampler::{Sampler, noise};
use crate::layers::joint_attention::spans;
use crate::probe::record;

/// The largest difference in f32, and the relative error in half precision. The latter are three
/// times those of upstream's own bf16, for one pass, for the decoder and for a whole sampling.
#[derive(Clone, Copy)]
struct Limit(f64, f64);
const EXACT: Limit = Limit(1e-6, 1e-6);
const CONDITION: Limit = Limit(5e-5, 0.027);
const PASS: Limit = Limit(2e-4, 0.027);
const ENCODER: Limit = Limit(5e-5, 0.06);
const DECODER: Limit = Limit(2e-5, 0.06);
const SAMPLED: Limit = Limit(2e-4, 0.096);
/// The errors of a sampling and of the decoder add up.
const SPOKEN: Limit = Limit(2e-4, SAMPLED.1 + DECODER.1);

const FRAMES: (&str, &str) = ("forced_length", "23");

struct Golden {
    backend: Backend,
    tensors: BTreeMap<String, Tensor>,
    used: RefCell<BTreeSet<String>>,
    faults: RefCell<Vec<String>>,
}

impl Golden {
    fn get(&self, name: &str) -> Tensor {
        self.used.borrow_mut().insert(name.into());
        self.tensors[name].shallow_clone()
    }

    fn input(&self, name: &str) -> Tensor {
        self.get(name).to(self.backend.device())
    }

    /// The rows of a request that are not masked.
    fn valid(&self, name: &str, request: i64, mask: &str) -> Tensor {
        self.get(name).get(request).narrow(
            0,
            0,
            self.get(mask).get(request).sum(None).int64_value(&[]),
        )
    }

    fn compare(&self, name: &str, actual: &Tensor, expected: &Tensor, limit: Limit) {
        let actual = actual.to(Device::Cpu).to_kind(Kind::Float);
        assert_eq!(actual.size(), expected.size(), "{name}");
        let (error, limit) = match self.backend.kind {
            Kind::Float => ((actual - expected).abs().max().double_value(&[]), limit.0),
            _ => (relative_error(&actual, expected), limit.1),
        };
        println!("{:?} {name} {error:.1e}", self.backend.kind);
        if error > limit || error.is_nan() {
            self.faults.borrow_mut().push(format!("{name} is off by {error}"));
        }
    }

    fn check(&self, name: &str, actual: &Tensor, limit: Limit) {
        self.compare(name, actual, &self.get(name), limit);
    }

    /// Ours are time × channels, and padded.
    fn check_signal(&self, name: &str, actual: &Tensor, limit: Limit) {
        self.check(name, &actual.narrow(1, 0, self.get(name).size()[1]).tr().unsqueeze(0), limit);
    }

    fn ids(&self, request: i64) -> Vec<i64> {
        self.valid("in.text_ids", request, "in.text_mask").try_into().unwrap()
    }

    fn contexts(&self, model: &Irodori, has_voice: bool) -> Vec<(Tensor, Option<Tensor>)> {
        let hear = |request| {
            let latent = self.valid("ref.latent", request, "in.ref_mask");
            has_voice.then(|| model.network.hear(&latent.to(self.backend.device())))
        };
        let texts = model.network.read(&[&self.ids(0), &self.ids(1)], &mut Graphs::default());
        texts.into_iter().zip([0, 1].map(hear)).collect()
    }

    fn trajectory(&self, model: &Irodori, has_voice: bool) -> Tensor {
        let mut sampler =
            Sampler::new(model, &self.get("in.noise"), &self.contexts(model, has_voice));
        let (mut graphs, mut all) = (Graphs::default(), vec![sampler.latents.shallow_clone()]);
        while !sampler.is_done(model) {
            sampler.step(model, &mut graphs);
            all.push(sampler.latents.shallow_clone());
        }
        Tensor::stack(&all, 0).to(Device::Cpu)
    }

    fn codec_encoder(&self, model: &Irodori) {
        for clip in 0..2 {
            let samples =
                Vec::try_from(self.get(&format!("in.ref_wav.{clip}")).flatten(0, 2)).unwrap();
            let (mean, notes) = record(|| model.codec.encode(&samples));
            let moments = &notes["moments"][0];
            self.check_signal(&format!("enc{clip}.quantizer.in_proj"), moments, ENCODER);
            // Upstream's first release draws from the distribution whose mean we take.
            let deviation = moments.narrow(1, 10, 10).softplus() + 1e-4;
            let drawn = mean.to(Device::Cpu)
                + deviation * self.get(&format!("in.ref_eps.{clip}")).get(0).tr();
            self.compare(
                "ref.latent",
                &drawn,
                &self.valid("ref.latent", clip, "in.ref_mask"),
                ENCODER,
            );
            if clip == 0 {
                self.check_signal("enc0.encoder.block.1.block.0", &notes["unit"][0], ENCODER);
                for stage in 2..=4 {
                    self.check_signal(
                        &format!("enc0.encoder.block.{stage}"),
                        &notes["stage"][stage - 1],
                        ENCODER,
                    );
                }
                self.check_signal("enc0.encoder", &notes["inner"][0], ENCODER);
            }
        }
    }

    fn codec_decoder(&self, model: &Irodori) {
        let (wave, notes) =
            record(|| model.codec.decode(&self.input("in.dec_latent").get(0), 3840));
        self.check_signal("dec.quantizer.out_proj", &notes["inner"][0], DECODER);
        for (index, stage) in notes["stage"].iter().enumerate() {
            self.check_signal(&format!("dec.decoder.model.{index}"), stage, DECODER);
        }
        for (part, note) in [(0, "snake"), (1, "resampled"), (4, "unit")] {
            self.check_signal(
                &format!("dec.decoder.model.1.block.{part}"),
                &notes[note][0],
                DECODER,
            );
        }
        self.check("dec.wave", &wave.view([1, 1, -1]), DECODER);
    }

    fn conditions(&self, model: &Irodori) {
        // Three texts run with no graph, which notes can't be part of.
        let (ids, network) = ([self.ids(0), self.ids(1)], &model.network);
        let (texts, text_notes) =
            record(|| network.read(&[&ids[0], &ids[1], &[1]], &mut Graphs::default()));
        for request in 0..2 {
            let latent = self.valid("ref.latent", request, "in.ref_mask").to(self.backend.device());
            let (speaker, speaker_notes) = record(|| network.hear(&latent));
            for (part, mask, context, notes, start) in [
                ("text", "in.text_mask", &texts[request as usize], &text_notes, 32 * request),
                ("speaker", "in.ref_mask", &speaker, &speaker_notes, 0),
            ] {
                let check = |name: String, actual: Tensor| {
                    self.compare(&name, &actual, &self.valid(&name, request, mask), CONDITION);
                };
                let own = |note: &Tensor| note.narrow(0, start, context.size()[0]);
                for (suffix, note) in [(".attention", "attention"), (".mlp", "mlp"), ("", "block")]
                {
                    check(format!("cond.{part}_encoder.blocks.0{suffix}"), own(&notes[note][0]));
                }
                check(format!("cond.{part}_norm"), own(&notes["encoded"][0]));
                let first_layer = context.select(1, 0).unflatten(2, [4, -1]).narrow(3, 0, 12);
                check(format!("cond.blocks.0.k_{part}"), first_layer.select(1, 0));
                check(format!("cond.blocks.0.v_{part}"), first_layer.select(1, 1));
            }
        }
    }

    fn dit(&self, model: &Irodori) {
        let (times, beat) = (Vec::try_from(self.get("in.t")).unwrap(), weights::no_beat());
        let files = open(TINY, &beat).unwrap();
        let build = |weights: &Weights<'_>| modulation::table(weights, &model.config, &times);
        let ((table, _), notes) =
            record(|| Checkpoint::open(&files).unwrap().load(self.backend, &beat, build).unwrap());
        for name in ["time_embedding", "cond_module"] {
            self.check(&format!("dit.{name}"), &notes[name][0], PASS);
        }
        for (request, (text, speaker)) in (0..).zip(self.contexts(model, true)) {
            let check = |name: &str, actual: &Tensor| {
                self.compare(name, actual, &self.get(name).get(request), PASS);
            };
            let speaker = speaker.unwrap();
            let conditions =
                Conditions { start: 0, text: text.size()[0], speaker: speaker.size()[0] };
            let branches = [[true, true], [true, false], [false, true], [false, false]];
            let spans =
                spans(self.backend, branches.into_iter().map(|it| (23, conditions.rows(it))));
            let (latents, context) = (
                self.input("in.noise").get(request).repeat([4, 1, 1]),
                Tensor::cat(&[text, speaker], 0),
            );
            let (velocities, notes) = record(|| {
                model.network.dit.forward(&latents, &table.get(request), &context, &spans)
            });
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

    fn sampling(&self, model: &Irodori) {
        self.check("in.noise", &noise(42, &[2, 23, 10]), EXACT);
        self.check("sample.schedule", &Tensor::from_slice(&model.times), Limit(2e-7, 2e-7));
        for (name, has_voice) in [("noref", false), ("ref", true)] {
            let trajectory = self.trajectory(model, has_voice);
            self.check(&format!("sample.{name}.trajectory"), &trajectory, SAMPLED);
            self.check(&format!("sample.{name}.latent"), &trajectory.get(30), SAMPLED);
            let latents = trajectory.get(30).to(self.backend.device());
            let waves = [0, 1].map(|request| model.codec.decode(&latents.get(request), 44160));
            self.check(
                &format!("sample.{name}.wave"),
                &Tensor::stack(&waves, 0).unsqueeze(1),
                SPOKEN,
            );
        }
        let variants: [(&str, &[_]); 6] = [
            ("unguided", &[("text_guidance", "0"), ("speaker_guidance", "0")]),
            ("joint", &[("guidance_mode", "joint"), ("text_guidance", "2")]),
            ("alternating", &[("guidance_mode", "alternating")]),
            (
                "window",
                &[("text_guidance", "0"), ("guidance_min_t", "0.2"), ("guidance_max_t", "0.8")],
            ),
            (
                "rescale",
                &[("truncation_factor", "0.8"), ("rescale_k", "1.2"), ("rescale_sigma", "3")],
            ),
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
            let model = tiny(self.backend, &[pairs, &[FRAMES, ("steps", "8")]].concat());
            self.check(
                &format!("sample.option.{name}"),
                &self.trajectory(&model, true).get(8),
                SAMPLED,
            );
        }
        let points = Moments::of(&self.input("in.trim_latents"));
        let points = Vec::from_iter(points.iter().map(|it| it.flat_from() as i64));
        self.check("trim.point", &Tensor::from_slice(&points), EXACT);
    }

    /// A whole request, from its text. That is spelt back from the ids that upstream gave it.
    fn request(&self) {
        let vocabulary = &fixture("/tokenizer.json")["model"]["vocab"];
        let spell = |ids: &[i64]| {
            let piece = |&id: &i64| match id {
                8..264 => vec![(id - 8) as u8],
                _ => vocabulary[id as usize][0].as_str().unwrap().replace('▁', "").into_bytes(),
            };
            String::from_utf8(ids[1..].iter().flat_map(piece).collect()).unwrap()
        };
        let model = tiny(self.backend, &[("seconds", "0.3"), ("steps", "30")]);
        for ids in [self.ids(0), self.ids(1)] {
            assert_eq!(model.vocabulary.encode(&spell(&ids)).unwrap().0, ids);
        }
        let ids: Vec<i64> =
            serde_json::from_value(fixture("/text_cases.json")["request_ids"].take()).unwrap();
        self.check("request.noise", &noise(2, &[1, 8, 10]), EXACT);
        let mut stream = Stream::new(Arc::new(model), 1);
        // The second time, it runs as graphs throughout.
        for _ in 0..2 {
            let chunks = run(&mut stream, vec![row(2, &spell(&ids), Vec::new())]);
            self.check("request.wave", &Tensor::from_slice(&chunks[0].audio).unsqueeze(0), SPOKEN);
        }
    }
}

fn every_tensor_matches(backend: Backend) {
    let tensors = Tensor::read_safetensors(format!("{TINY}/golden.safetensors")).unwrap();
    let (used, faults) = Default::default();
    let golden = Golden { backend, tensors: tensors.into_iter().collect(), used, faults };
    let model = tiny(backend, &[FRAMES, ("steps", "30")]);
    assert_eq!(model.network.dit.heads.are_fused(backend), backend.kind != Kind::Float);
    golden.codec_encoder(&model);
    golden.codec_decoder(&model);
    golden.conditions(&model);
    golden.dit(&model);
    golden.sampling(&model);
    golden.request();
    assert_eq!(golden.faults.take(), [""; 0]);
    assert_eq!(golden.used.take(), golden.tensors.into_keys().collect());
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
