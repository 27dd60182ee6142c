//! One stream of Irodori: it samples a batch together, and then decodes its rows one by one.

use std::collections::VecDeque;
use std::sync::Arc;

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;
use tch::{Device, Tensor};

use super::Irodori;
use super::network::VOICE_FRAMES;
use super::sampler::{PassGraphs, Sampler, noise};
use super::tail::Moments;
use crate::backend::Graphs;
use crate::rows;

struct Request {
    key: u64,
    warning: Option<String>,
    /// Its place in the sampler's batch.
    index: i64,
}

struct Batch {
    sampler: Sampler,
    /// Those that are neither delivered nor cancelled.
    requests: VecDeque<Request>,
    /// Of every latent, once the sampler is done.
    moments: Option<Vec<Moments>>,
}

pub(super) struct Stream {
    // The graphs come first, since they must go before the weights do.
    text_graphs: Graphs<2>,
    pass_graphs: PassGraphs,
    model: Arc<Irodori>,
    batch_size: usize,
    batch: Option<Batch>,
}

impl Stream {
    pub(super) fn new(model: Arc<Irodori>, batch_size: usize) -> Self {
        let (text_graphs, pass_graphs) = Default::default();
        Self { text_graphs, pass_graphs, model, batch_size, batch: None }
    }

    /// A row's ids, its seed, and any warning.
    fn open(&self, row: &Row) -> Result<(Vec<i64>, i64, Option<String>), String> {
        let Irodori { vocabulary, codec_config, .. } = &*self.model;
        let (ids, warning) = vocabulary.encode(&rows::text(row))?;
        let (samples, frame) = (row.audio.len(), codec_config.hop() as usize);
        if (1..frame).contains(&samples) {
            return Err(format!("the voice has {samples} samples, and needs {frame} at least"));
        }
        if row.audio.iter().any(|sample| !sample.is_finite()) {
            return Err("the voice has samples that are not finite".into());
        }
        Ok((ids, rows::seed(row)?, warning))
    }

    fn start(&mut self, texts: &[&[i64]], voices: &[&[f32]], seeds: &[i64]) -> Sampler {
        let Irodori { network, codec, config, codec_config, settings, .. } = &*self.model;
        let most = (VOICE_FRAMES * codec_config.hop()) as usize;
        let hear = |voice: &&[f32]| {
            (!voice.is_empty())
                .then(|| network.hear(&codec.encode(&voice[..voice.len().min(most)])))
        };
        let texts = network.read(texts, &mut self.text_graphs);
        let requests: Vec<_> = texts.into_iter().zip(voices.iter().map(hear)).collect();
        let draw = |&seed| noise(seed, &[settings.frames, config.latent_dim]);
        let noise = Tensor::stack(&seeds.iter().map(draw).collect::<Vec<_>>(), 0);
        Sampler::new(&self.model, &noise, &requests)
    }
}

impl Model for Stream {
    fn room(&self) -> usize {
        if self.batch.is_some() { 0 } else { self.batch_size }
    }

    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
        let (mut refused, mut requests) = (Vec::new(), VecDeque::new());
        let (mut texts, mut voices, mut seeds) = (Vec::new(), Vec::new(), Vec::new());
        for row in &rows {
            match self.open(row) {
                Ok((ids, seed, warning)) => {
                    requests.push_back(Request {
                        key: row.key,
                        warning,
                        index: texts.len() as i64,
                    });
                    texts.push(ids);
                    voices.push(&row.audio[..]);
                    seeds.push(seed);
                }
                Err(cause) => refused.push(rows::failure(row.key, cause)),
            }
        }
        if !requests.is_empty() {
            let texts: Vec<&[i64]> = texts.iter().map(Vec::as_slice).collect();
            let sampler = self.start(&texts, &voices, &seeds);
            self.batch = Some(Batch { sampler, requests, moments: None });
        }
        refused
    }

    fn step(&mut self) -> Vec<Chunk> {
        let (Some(Batch { sampler, requests, moments }), model) = (&mut self.batch, &*self.model)
        else {
            return Vec::new();
        };
        if !sampler.is_done(model) {
            sampler.step(model, &mut self.pass_graphs);
            return Vec::new();
        }
        let moments = moments.get_or_insert_with(|| Moments::of(&sampler.latents));
        let chunk = requests.pop_front().map(|Request { key, warning, index }| {
            let Some(samples) = samples_kept(model, &moments[index as usize]) else {
                return rows::failure(key, rows::OVERFLOW.into());
            };
            let wave = model.codec.decode(&sampler.latents.get(index), samples).to(Device::Cpu);
            rows::with_audio(Chunk { key, is_last: true, warning, ..Chunk::default() }, &wave)
        });
        self.batch.take_if(|batch| batch.requests.is_empty());
        Vec::from_iter(chunk)
    }

    fn cancel(&mut self, key: u64) {
        self.batch.take_if(|batch| {
            batch.requests.retain(|request| request.key != key);
            batch.requests.is_empty()
        });
    }
}

/// `None` if the latent has overflowed. One that is flat from its start is kept whole.
pub(super) fn samples_kept(model: &Irodori, moments: &Moments) -> Option<i64> {
    let (settings, hop) = (&model.settings, model.codec_config.hop());
    let cut = Some(moments.flat_from() as i64 * hop).filter(|&cut| settings.trims && cut > 0);
    moments.are_finite().then(|| cut.map_or(settings.samples, |cut| cut.min(settings.samples)))
}
