//! The Euler sampler, which carries a batch of latents from noise to speech.

use tch::Tensor;

use super::Irodori;
use super::guidance::{Conditions, Guidance};
use crate::backend::Graphs;
use crate::layers::joint_attention::spans;
use crate::layers::padded;

/// With more rows, a GPU takes longer to run the kernels than the host does to launch them.
const MAX_GRAPHED_ROWS: i64 = 3000;

pub(super) type PassGraphs = Graphs<7>;

/// The sequences of one pass through the DiT, on the device.
struct Pass {
    guidance: Guidance,
    spans: Tensor,
    /// Each sequence's request.
    requests: Tensor,
    /// For each request, equally many of its sequences, with their weights.
    terms: Tensor,
    weights: Tensor,
}

impl Pass {
    fn new(model: &Irodori, guidance: Guidance, conditions: &[Conditions]) -> Self {
        let all: Vec<_> = conditions.iter().map(|&request| guidance.terms(request)).collect();
        let most = all.iter().map(Vec::len).max().unwrap_or(0);
        let (mut requests, mut terms, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for (request, own) in (0_i64..).zip(&all) {
            terms.extend((0..most).map(|term| (requests.len() + term % own.len()) as i64));
            weights.extend((0..most).map(|term| own.get(term).map_or(0.0, |it| it.1 as f32)));
            requests.extend(own.iter().map(|_| request));
        }
        let (backend, frames) = (model.backend, model.settings.frames);
        Self {
            guidance,
            spans: spans(backend, all.iter().flatten().map(|(rows, _)| (frames, rows.clone()))),
            requests: backend.upload_slice(&requests),
            terms: backend.upload_slice(&terms),
            weights: backend.upload_slice(&weights).view([all.len() as i64, -1, 1, 1]),
        }
    }
}

pub(super) struct Sampler {
    /// Requests × frames × width, in f32.
    pub(super) latents: Tensor,
    conditions: Vec<Conditions>,
    context: Tensor,
    /// The context with the speaker's rows boosted.
    boosted: Option<Tensor>,
    passes: Vec<Pass>,
    steps_done: usize,
}

impl Sampler {
    /// Each request has its text's context, and perhaps its speaker's.
    pub(super) fn new(
        model: &Irodori,
        noise: &Tensor,
        requests: &[(Tensor, Option<Tensor>)],
    ) -> Self {
        let (mut conditions, mut rows) = (Vec::new(), 0);
        for (text, speaker) in requests {
            let (text, speaker) = (text.size()[0], speaker.as_ref().map_or(0, |it| it.size()[0]));
            conditions.push(Conditions { start: rows, text, speaker });
            rows += text + speaker;
        }
        let parts = requests.iter().flat_map(|(text, speaker)| [Some(text), speaker.as_ref()]);
        let mut context = Tensor::cat(&parts.flatten().collect::<Vec<_>>(), 0);
        if is_graphed(model, requests.len() as i64) {
            let mut shape = context.size();
            shape[0] = (rows as usize).next_power_of_two().max(64) as i64;
            context = padded(&context, &shape);
        }
        let boosted = model.settings.boost.map(|boost| {
            let boosted = context.copy();
            for rows in conditions.iter().map(|it| it.rows([false, true])) {
                let mut part =
                    boosted.slice(0, rows.start, rows.end, 1).slice(1, 0, boost.layers, 1);
                part *= boost.scale;
            }
            boosted
        });
        let latents = model.backend.upload(noise) * model.settings.truncation;
        Self { latents, conditions, context, boosted, passes: Vec::new(), steps_done: 0 }
    }

    pub(super) fn is_done(&self, model: &Irodori) -> bool {
        self.steps_done == model.settings.steps
    }

    /// Queues one step, and doesn't wait for it.
    pub(super) fn step(&mut self, model: &Irodori, graphs: &mut PassGraphs) {
        let (Irodori { network, settings, times, .. }, step) = (model, self.steps_done);
        let guidance = Guidance::at(settings, step, times[step]);
        let known = self.passes.iter().position(|pass| pass.guidance == guidance);
        let index = known.unwrap_or_else(|| {
            self.passes.push(Pass::new(model, guidance, &self.conditions));
            self.passes.len() - 1
        });
        let Pass { spans, requests, terms, weights, .. } = &self.passes[index];
        // A boost that would never start is never ended either.
        let boost = settings.boost.filter(|it| times[step] >= it.from_t || it.from_t > times[0]);
        let context = boost.and(self.boosted.as_ref()).unwrap_or(&self.context);
        let modulation = network.modulation.get(step as i64);

        let velocity = graphs.run_if(
            is_graphed(model, spans.size()[0]),
            [&self.latents, &modulation, context, spans, requests, terms, weights],
            |[latents, modulation, context, spans, requests, terms, weights]| {
                let input = latents.index_select(0, requests);
                let each = network.dit.forward(&input, modulation, context, spans);
                let by_request = each.index_select(0, terms).unflatten(0, &weights.size()[..2]);
                (by_request * weights).sum_dim_intlist(1, false, None)
            },
        );
        let (time, span) = (f64::from(times[step]), f64::from(times[step + 1] - times[step]));
        self.latents = match settings.rescale {
            None => &self.latents + velocity * span,
            Some((k, sigma)) => {
                let signal = (sigma * (1.0 - time) / time).powi(2);
                let ratio = (signal + 1.0) / (signal / k + 1.0);
                let kept = 1.0 + span * (ratio - 1.0) / (1.0 - time);
                &self.latents * kept + velocity * (span * ratio)
            }
        };
        self.steps_done += 1;
    }
}

fn is_graphed(model: &Irodori, sequences: i64) -> bool {
    model.network.dit.heads.are_fused(model.backend)
        && sequences * model.settings.frames <= MAX_GRAPHED_ROWS
}
