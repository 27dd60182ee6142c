//! The state of every slot, on the device, so that a step needs nothing from the host.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use tch::{Device, Kind, Tensor};

use crate::backend::Backend;

/// In a prompt, a token that the model is to choose.
pub(crate) const CHOSEN: i64 = -1;

#[derive(Clone)]
pub(crate) struct Prompt {
    pub(crate) tokens: Vec<i64>,
    /// The most tokens to add; at least 1.
    pub(crate) limit: usize,
    pub(crate) seed: u64,
    /// Zero is greedy.
    pub(crate) temperature: f32,
    /// Marks the row for rules of the model's own.
    pub(crate) is_special: bool,
}

/// One slot's tokens on the host, with its prompt.
#[derive(Debug, Clone)]
pub(crate) struct Sequence {
    pub(crate) tokens: Vec<i64>,
    /// The log of each token's probability. Those within the prompt mean nothing.
    pub(crate) logprobs: Vec<f32>,
}

/// One row for each slot. Prompts are fed a token a step, so rows at any stage share a step.
pub(crate) struct Sequences {
    pub(crate) tokens: Tensor,
    pub(super) logprobs: Tensor,
    /// Of the token that the next step reads.
    pub(crate) positions: Tensor,
    /// The position of the prompt's last token.
    prompt_ends: Tensor,
    pub(super) ends: Tensor,
    pub(crate) is_live: Tensor,
    pub(crate) is_special: Tensor,
    /// A column.
    pub(crate) temperatures: Tensor,
    /// A uniform number for each position, from the row's own seed.
    noise: Tensor,
}

impl Sequences {
    pub(crate) fn new(backend: Backend, slots: i64, capacity: i64) -> Self {
        let zeros = |shape: &[i64], kind| Tensor::zeros(shape, (kind, backend.device()));
        Self {
            // A row that has ended still writes past its end.
            tokens: zeros(&[slots, capacity + 1], Kind::Int64),
            logprobs: zeros(&[slots, capacity + 1], Kind::Float),
            positions: zeros(&[slots], Kind::Int64),
            prompt_ends: zeros(&[slots], Kind::Int64),
            ends: zeros(&[slots], Kind::Int64),
            is_live: zeros(&[slots], Kind::Bool),
            is_special: zeros(&[slots], Kind::Bool),
            temperatures: zeros(&[slots, 1], Kind::Float),
            noise: zeros(&[slots, capacity + 1], Kind::Float),
        }
    }

    pub(crate) fn len(&self) -> i64 {
        self.positions.size()[0]
    }

    /// A view of the first so many slots.
    pub(crate) fn first(&self, slots: i64) -> Self {
        let first = |all: &Tensor| all.narrow(0, 0, slots);
        Self {
            tokens: first(&self.tokens),
            logprobs: first(&self.logprobs),
            positions: first(&self.positions),
            prompt_ends: first(&self.prompt_ends),
            ends: first(&self.ends),
            is_live: first(&self.is_live),
            is_special: first(&self.is_special),
            temperatures: first(&self.temperatures),
            noise: first(&self.noise),
        }
    }

    pub(crate) fn start(&mut self, backend: Backend, slots: &Tensor, prompts: &[Prompt]) {
        let width = self.tokens.size()[1] as usize;
        let (mut numbers, mut floats) = (Vec::new(), Vec::new());
        for Prompt { tokens, limit, seed, temperature, is_special } in prompts {
            let (prompt_end, mut random) = (tokens.len() - 1, ChaCha8Rng::seed_from_u64(*seed));
            assert!(prompt_end + limit < width - 1, "a sequence would outgrow its cache");
            numbers
                .extend([prompt_end, prompt_end + limit, (*is_special).into()].map(|it| it as i64));
            numbers.extend(tokens.iter().copied().chain(std::iter::repeat(CHOSEN)).take(width));
            floats.push(*temperature);
            floats.extend((0..width).map(|_| (random.next_u32() >> 8) as f32 / (1 << 24) as f32));
        }
        let numbers = backend.upload_slice(&numbers).view([prompts.len() as i64, -1]);
        _ = self.prompt_ends.index_copy_(0, slots, &numbers.select(1, 0));
        _ = self.ends.index_copy_(0, slots, &numbers.select(1, 1));
        _ = self.is_special.index_copy_(0, slots, &numbers.select(1, 2).ne(0));
        _ = self.tokens.index_copy_(0, slots, &numbers.narrow(1, 3, width as i64));
        let floats = backend.upload_slice(&floats).view([prompts.len() as i64, -1]);
        _ = self.temperatures.index_copy_(0, slots, &floats.narrow(1, 0, 1));
        _ = self.noise.index_copy_(0, slots, &floats.narrow(1, 1, width as i64));
        _ = self.positions.index_fill_(0, slots, 0);
        _ = self.is_live.index_fill_(0, slots, 1);
    }

    /// Each row's token at `positions`.
    pub(crate) fn tokens_at(&self, positions: &Tensor) -> Tensor {
        self.tokens.gather(1, &positions.unsqueeze(1), false).squeeze_dim(1)
    }

    /// How many tokens each row has added to its prompt. Negative while the prompt is being fed.
    pub(crate) fn added(&self) -> Tensor {
        &self.positions - &self.prompt_ends
    }

    pub(crate) fn present_noise(&self) -> Tensor {
        self.noise.gather(1, &self.positions.unsqueeze(1), false)
    }

    /// Appends `chosen` wherever the prompt has no token, and ends the rows that are done.
    /// `logprobs` is a column, with that of each choice.
    pub(crate) fn advance(&mut self, chosen: &Tensor, logprobs: &Tensor, stop_token: i64) {
        let next = &self.positions + 1;
        let given = self.tokens_at(&next);
        let token = chosen.where_self(&given.eq(CHOSEN), &given);
        _ = self.tokens.scatter_(1, &next.unsqueeze(1), &token.unsqueeze(1));
        _ = self.logprobs.scatter_(1, &next.unsqueeze(1), &logprobs.to_kind(Kind::Float));
        self.positions += &self.is_live;
        _ = self
            .is_live
            .logical_and_(&token.ne(stop_token))
            .logical_and_(&next.lt_tensor(&self.ends));
    }

    /// Waits for the device.
    pub(crate) fn liveness(&self) -> Vec<bool> {
        Vec::try_from(self.is_live.to(Device::Cpu)).expect("they are booleans")
    }

    /// The sequences of some slots, each with its row of `more`, in one copy from the device.
    pub(crate) fn read(&self, slots: &Tensor, more: &Tensor) -> Vec<(Sequence, Vec<f32>)> {
        // A float holds any token's id exactly.
        let parts = [&self.positions.unsqueeze(1), &self.tokens, &self.logprobs, more];
        let all = Tensor::cat(&parts.map(|it| it.index_select(0, slots).to_kind(Kind::Float)), 1);
        let all = all.to(Device::Cpu);
        let width = self.tokens.size()[1] as usize;
        let of_row = |row: &[f32]| {
            let len = row[0] as usize + 1;
            let tokens = row[1..][..len].iter().map(|&token| token as i64).collect();
            let logprobs = row[1 + width..][..len].to_vec();
            (Sequence { tokens, logprobs }, row[1 + 2 * width..].to_vec())
        };
        crate::cpu::floats(&all).chunks(all.size()[1] as usize).map(of_row).collect()
    }
}
