//! Denoises rows of one shape together, each with its own steps, guidance and prompts.

use tch::Tensor;

use super::Wan;
use super::dit::Dit;
use super::unipc::{STATE, Schedule};
use crate::backend::{Backend, Graphs};
use crate::layers::span_attention::{Memory, Spans};
use crate::probe;

/// With more tokens in a pass, the host keeps ahead of the device with no graph.
const MOST_GRAPHED: i64 = 2048;

pub(super) type PassGraphs = Graphs<5>;

pub(super) struct Member {
    pub(super) schedule: Schedule,
    pub(super) guidance: f64,
    pub(super) prompt: Memory,
    /// `None` unless it is guided.
    pub(super) negative: Option<Memory>,
}

/// A pass has a sequence for each member's prompt, and then one for each negative prompt.
struct Pass {
    /// For each sequence, its member.
    sources: Tensor,
    /// For each member, the sequence that it is steered away from, which may be its own.
    opposites: Tensor,
    guidance: Tensor,
    spans: [Spans; 2],
}

fn sequences(members: &[Member]) -> impl Iterator<Item = (usize, &Memory)> {
    let negatives =
        members.iter().enumerate().filter_map(|(index, it)| Some((index, it.negative.as_ref()?)));
    members.iter().map(|member| &member.prompt).enumerate().chain(negatives)
}

impl Pass {
    fn new(backend: Backend, dit: &Dit, members: &[Member], tokens: i64) -> Self {
        let sources: Vec<i64> = sequences(members).map(|(member, _)| member as i64).collect();
        let mut opposites = vec![0; members.len()];
        (0..).zip(&sources).for_each(|(sequence, &member)| opposites[member as usize] = sequence);
        let guidance: Vec<f32> = members.iter().map(|member| member.guidance as f32).collect();
        let spans = |is_across: bool| {
            let each =
                sequences(members).map(|(_, memory)| (tokens, is_across.then(|| memory.share())));
            Spans::new(backend, dit.heads, each)
        };
        Self {
            sources: backend.upload_slice(&sources),
            opposites: backend.upload_slice(&opposites),
            guidance: backend.upload_slice(&guidance).view([-1, 1, 1]),
            spans: [false, true].map(spans),
        }
    }
}

pub(super) struct Sampler {
    backend: Backend,
    members: Vec<Member>,
    /// Members × parts × tokens × values, in f32.
    state: Tensor,
    turns: Tensor,
    step: usize,
    pass: Option<Pass>,
}

/// `matrices` is members × parts × parts and velocity.
pub(super) fn advance(state: &Tensor, velocity: &Tensor, matrices: &Tensor) -> Tensor {
    matrices.bmm(&Tensor::cat(&[state, &velocity.unsqueeze(1)], 1).flatten(2, -1)).view_as(state)
}

impl Sampler {
    /// `noise` is members × tokens × values.
    pub(super) fn new(
        backend: Backend,
        members: Vec<Member>,
        noise: &Tensor,
        turns: Tensor,
    ) -> Self {
        let state = noise.unsqueeze(1).constant_pad_nd([0, 0, 0, 0, 0, STATE as i64 - 1]);
        Self { backend, members, state, turns, step: 0, pass: None }
    }

    pub(super) fn is_done(&self, member: usize) -> bool {
        self.members[member].schedule.times.len() == self.step
    }

    /// Takes out the members that `leave`, and returns their latents.
    pub(super) fn remove(&mut self, leave: &[bool]) -> Tensor {
        let [gone, kept] = [true, false].map(|wanted| {
            let indices: Vec<i64> =
                (0..).zip(leave).filter(|it| *it.1 == wanted).map(|it| it.0).collect();
            match indices.is_empty() {
                true => self.state.narrow(0, 0, 0),
                false => self.state.index_select(0, &self.backend.upload_slice(&indices)),
            }
        });
        let mut leave = leave.iter();
        self.members.retain(|_| leave.next() == Some(&false));
        (self.state, self.pass) = (kept, None);
        gone.select(1, 0)
    }

    /// No member may be done.
    pub(super) fn step(&mut self, Wan { dit, heartbeat, .. }: &Wan, graphs: &mut PassGraphs) {
        let Self { backend, members, state, turns, step, pass } = self;
        let Pass { sources, opposites, guidance, spans: [within, across] } =
            pass.get_or_insert_with(|| Pass::new(*backend, dit, members, state.size()[2]));
        let mut times: Vec<f32> =
            sequences(members).map(|(member, _)| members[member].schedule.times[*step]).collect();
        if times.iter().all(|&time| time == times[0]) {
            times.truncate(1);
        }
        let matrices = members.iter().flat_map(|member| member.schedule.matrix(*step)).flatten();
        let numbers: Vec<f32> =
            times.iter().copied().chain(matrices.map(|value| value as f32)).collect();
        let numbers = backend.upload_slice(&numbers).tensor_split_indices([times.len() as i64], 0);

        let latents = state.select(1, 0).index_select(0, sources);
        let is_graphed = across.are_fused() && across.rows() <= MOST_GRAPHED;
        let inputs = [&latents, &numbers[0], &*turns, &within.table, &across.table];
        let velocities =
            graphs.run_if(is_graphed, inputs, |[latents, times, turns, own, other]| {
                dit.velocity(
                    [latents, times, turns],
                    [&within.with_table(own), &across.with_table(other)],
                    heartbeat,
                )
            });
        let wanted = velocities.narrow(0, 0, members.len() as i64);
        let velocity = probe::noted(
            "velocity",
            velocities.index_select(0, opposites).lerp_tensor(&wanted, guidance),
        );
        *state = advance(state, &velocity, &numbers[1].view([-1, STATE as i64, STATE as i64 + 1]));
        probe::note("latents", || state.select(1, 0));
        *step += 1;
    }
}
