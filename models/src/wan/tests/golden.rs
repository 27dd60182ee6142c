//! Every tensor that diffusers, or SGLang's sampler, computed with the tiny checkpoint.

use super::super::sampler::{Member, Sampler, advance};
use super::super::settings::Conventions;
use super::super::unipc::{STATE, Schedule};
use super::*;
use crate::backend::cuda::Gpu;
use crate::layers::volume::Past;

use crate::testing::Within::{Largest, Relative};

const REQUEST: [(&str, &str); 5] = [
    ("width", "48"),
    ("height", "32"),
    ("num_frames", "5"),
    ("steps", "4"),
    ("guidance_scale", "7.5"),
];
const PATCHES: [i64; 3] = [2, 2, 3];
const GRIDS: [(Conventions, &str); 2] =
    [(Conventions::Diffusers, "diffusers"), (Conventions::Sglang, "sglang")];

fn limit(exact: f64, half: f64) -> Limit {
    Limit(Largest(exact), Relative(half))
}

fn always(largest: f64) -> Limit {
    Limit(Largest(largest), Largest(largest))
}

/// The ids of each row, without its padding.
fn ids(golden: &Golden, prefix: &str) -> Vec<Vec<i64>> {
    let [ids, mask] =
        ["input_ids", "attention_mask"].map(|name| golden.get(&format!("{prefix}{name}")));
    let row = |row| ids.get(row).masked_select(&mask.get(row).ne(0)).try_into().unwrap();
    (0..ids.size()[0]).map(row).collect()
}

fn unpatched(model: &Wan, latents: &Tensor) -> Tensor {
    dit::from_patches(latents, &model.config.dit, PATCHES).movedim(-1, 1)
}

fn check_text(model: &Wan, golden: &Golden) {
    let negative = model.vocabulary.encode(&model.settings.usual.negative_prompt, "").unwrap().0;
    assert_eq!([negative], ids(golden, "negative_")[..]);
    let second = model.vocabulary.encode("Random prompt 7 for benchmarking diffusion models", "");
    assert_eq!(second.unwrap().0, ids(golden, "")[1]);
    for prefix in ["", "negative_"] {
        let ids = ids(golden, prefix);
        let encoded = model.text_encoder.encode(&ids.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let each =
            encoded.split_with_sizes(ids.iter().map(|ids| ids.len() as i64).collect::<Vec<_>>(), 0);
        let each: Vec<_> =
            each.iter().map(|rows| crate::layers::padded(rows, &[512, 40])).collect();
        golden.check(
            &format!("{prefix}prompt_embeds"),
            &Tensor::stack(&each, 0),
            limit(5e-5, 0.03),
        );
    }
}

fn check_schedules(golden: &Golden) {
    for ((conventions, name), short) in GRIDS.into_iter().zip(["", "sglang."]) {
        for (steps, prefix) in [(4, short.into()), (20, format!("sched20.{name}."))] {
            let Schedule { sigmas, times } = Schedule::new(conventions, 3.0, steps);
            golden.check(&format!("{prefix}sigmas"), &Tensor::from_slice(&sigmas), always(2e-7));
            golden.check(&format!("{prefix}timesteps"), &Tensor::from_slice(&times), EQUAL);
        }
        let (schedule, start) = (Schedule::new(conventions, 3.0, 20), golden.input("sched20.x0"));
        let mut state = crate::layers::padded(&start.view([1, 1, -1]), &[1, STATE as i64, 64]);
        let step = |(step, velocity): (usize, &Tensor)| {
            let matrix = golden
                .backend
                .upload_slice(schedule.matrix(step).as_flattened())
                .to_kind(Kind::Float);
            state = advance(&state, &velocity.view([1, -1]), &matrix.view([1, STATE as i64, -1]));
            state.select(1, 0).view_as(&start)
        };
        let latents: Vec<_> =
            golden.input("sched20.velocity").unbind(0).iter().enumerate().map(step).collect();
        golden.check(&format!("sched20.{name}.latents"), &Tensor::stack(&latents, 0), always(2e-5));
    }
}

/// One pass with no guidance, which starts at the time 999.
fn check_pass(model: &Wan, golden: &Golden) {
    let draws = [42, 43].map(|seed| noise(seed, &[16, 2, 4, 6]));
    golden.check("noise", &Tensor::stack(&draws, 0), always(1e-6));
    let lengths: Vec<i64> = ids(golden, "").iter().map(|ids| ids.len() as i64).collect();
    let rows = [0, 1]
        .map(|row| golden.input("prompt_embeds").get(row).narrow(0, 0, lengths[row as usize]));
    let member = |prompt| Member {
        schedule: Schedule::new(Conventions::Sglang, 3.0, 4),
        guidance: 1.0,
        prompt,
        negative: None,
    };
    let members =
        model.dit.text.remember(&Tensor::cat(&rows, 0), &lengths).into_iter().map(member).collect();
    let noise = dit::to_patches(&golden.input("noise").movedim(1, -1), &model.config.dit);
    let mut sampler =
        Sampler::new(model.backend, members, &noise, conditions::turns(model.backend, 32, PATCHES));
    let notes = record(|| sampler.step(model, &mut Default::default())).1;
    let within = limit(1e-4, 0.02);
    golden.check("dit.tokens", &notes["tokens"][0], within);
    golden.check("dit.block0", &notes["tokens"][1], within);
    golden.check("dit.modulation", &notes["modulation"][0].repeat([2, 1, 1]), within);
    golden.check("dit.output", &unpatched(model, &notes["velocity"][0]), within);
}

fn check_decoder(model: &Wan, golden: &Golden) {
    let latents = golden.input("vae13.z").movedim(1, -1);
    for cuts in [&[1, 2, 3][..], &[1], &[1, 3]] {
        let mut past = Past::default();
        let decode = |(index, stretch): (usize, &Tensor)| {
            past.start_stretch(index == cuts.len());
            model.vae.decode(stretch, index == 0, &mut past, &model.heartbeat).clamp(-1, 1)
        };
        let frames: Vec<_> =
            latents.tensor_split_indices(cuts, 1).iter().enumerate().map(decode).collect();
        golden.check("vae13.video", &Tensor::cat(&frames, 1).movedim(-1, 1), limit(1e-4, 0.08));
    }
}

/// As a job would have it, from the ids on. The second time, every step is a graph's replay.
fn check_requests(golden: &Golden, (conventions, name): (Conventions, &str), vae: &str) {
    let negative = json_fixture("wan/golden.json")["negative_prompt"].as_str().unwrap().to_string();
    let own = [("conventions", name), ("negative_prompt", &negative), ("vae_dtype", vae)];
    let model = Arc::new(tiny(golden.backend, &[&REQUEST[..], &own].concat()));
    let mut stream = Stream::new(Arc::clone(&model), 2, i64::MAX);
    for _ in 0..2 {
        assert!(stream.admit(vec![row(42, "a", Vec::new()), row(43, "a", Vec::new())]).is_empty());
        stream.waiting.iter_mut().zip(ids(golden, "")).for_each(|(task, ids)| task.prompt = ids);
        let (chunks, notes) =
            record(|| std::iter::repeat_with(|| stream.step()).find(|it| !it.is_empty()).unwrap());
        let steps = |name: &str| {
            Tensor::stack(
                &notes[name].iter().map(|it| unpatched(&model, it)).collect::<Vec<_>>(),
                0,
            )
        };
        if conventions == Conventions::Sglang {
            golden.check("sglang.latents", &steps("latents"), limit(3e-4, 0.05));
            continue;
        }
        golden.check("velocity", &steps("velocity"), limit(5e-4, 0.06));
        golden.check("latents", &steps("latents"), limit(3e-4, 0.05));
        golden.check("video", &Tensor::cat(&notes["video"], 1).movedim(-1, 1), limit(5e-4, 0.1));
        let bytes: Vec<u8> =
            chunks.into_iter().flat_map(|chunk| chunk.frames.unwrap().pixels).collect();
        let colours = Tensor::from_slice(&bytes).view([2, 5, 32, 48, 3]).movedim(-1, 1) / 127.5 - 1;
        golden.compare("pixels", &colours, &golden.get("video"), limit(5e-4 + 1.0 / 255.0, 0.1));
    }
}

fn check_all(backend: Backend, vae: &str) {
    let (golden, model) = (Golden::open("wan", backend), tiny(backend, &[("vae_dtype", vae)]));
    let _no_gradients = tch::no_grad_guard();
    check_text(&model, &golden);
    check_schedules(&golden);
    check_pass(&model, &golden);
    check_decoder(&model, &golden);
    GRIDS.into_iter().for_each(|grid| check_requests(&golden, grid, vae));
    golden.finish(|_| false);
}

#[test]
fn the_cpu_gives_upstreams_tensors() {
    check_all(Backend::CPU, "f32");
    check_all(Backend { kind: Kind::BFloat16, ..Backend::CPU }, "f32");
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_gives_upstreams_tensors() {
    for (kind, vae) in [(Kind::Float, "f32"), (Kind::BFloat16, "f32"), (Kind::Half, "bf16")] {
        check_all(on_gpu(kind), vae);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn so_do_the_paths_for_older_gpus() {
    let backend = on_gpu(Kind::BFloat16);
    check_all(
        Backend { gpu: backend.gpu.map(|gpu| Gpu { has_warpgroups: false, ..gpu }), ..backend },
        "f32",
    );
    check_all(backend.plain(), "f32");
}
