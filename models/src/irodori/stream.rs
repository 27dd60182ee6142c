//! One stream of Irodori: it samples a batch together, and then decodes its rows one by one.

use std::collections::VecDeque;
use std::sync::Arc;

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;
use tch::Tensor;

use super::Irodori;
use super::sampler::{PassGraphs, Sampler};
use super::tail::Moments;
use crate::backend::{Download, Graphs};
use crate::{limits, rows};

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
    /// A row that is being decoded. The host takes it over once it has given the device more work.
    leaving: Option<(Chunk, Download)>,
}

impl Stream {
    pub(super) fn new(model: Arc<Irodori>, batch_size: usize) -> Self {
        let (text_graphs, pass_graphs) = Default::default();
        Self { text_graphs, pass_graphs, model, batch_size, batch: None, leaving: None }
    }

    #[cfg(test)]
    pub(super) fn latents(&self) -> Tensor {
        self.batch.as_ref().unwrap().sampler.latents.shallow_clone()
    }

    /// A row's ids, its seed, and any warning.
    fn open(&self, row: &Row) -> Result<(Vec<i64>, i64, Option<String>), String> {
        let Irodori { vocabulary, codec_config, settings, .. } = &*self.model;
        let (ids, cut_text) = vocabulary.encode(&rows::column(row, "text"))?;
        let (samples, frame) = (row.audio.len(), codec_config.hop() as usize);
        if (1..frame).contains(&samples) {
            let [has, needs] =
                [samples, frame].map(|it| it * 1000 / codec_config.sample_rate as usize);
            return Err(format!("the voice lasts {has} ms, and needs {needs} ms at least"));
        }
        rows::check_voice(&row.audio)?;
        let cut_voice = settings.voice_limit.warning(&row.audio);
        Ok((ids, rows::seed(row)?, limits::joined([cut_text, cut_voice])))
    }

    /// A step of the sampler, or after those the decoding of a row. Returns the row if it fails.
    fn queue_work(&mut self) -> Option<Chunk> {
        let (Batch { sampler, requests, moments }, model) = (self.batch.as_mut()?, &*self.model);
        if !sampler.is_done(model) {
            sampler.step(model, &mut self.pass_graphs);
            return None;
        }
        let Request { key, warning, index } = requests.pop_front()?;
        let moments = moments.get_or_insert_with(|| Moments::of(&sampler.latents));
        let moments = &moments[index as usize];
        let decoded =
            samples_kept(model, moments).ok_or(rows::OVERFLOW.into()).and_then(|samples| {
                let warning = limits::joined([warning, check_ending(model, moments)?]);
                let wave = model.codec.decode(&sampler.latents.get(index), samples);
                let chunk = Chunk { key, is_last: true, warning, ..Chunk::default() };
                Ok((chunk, model.backend.download(&wave)))
            });
        self.batch.take_if(|batch| batch.requests.is_empty());
        match decoded {
            Ok(leaving) => self.leaving = Some(leaving),
            Err(cause) => return Some(rows::failure(key, cause)),
        }
        None
    }

    fn start(&mut self, texts: &[&[i64]], voices: &[&[f32]], seeds: &[i64]) -> Sampler {
        let Irodori { network, codec, config, settings, .. } = &*self.model;
        let hear = |voice: &&[f32]| {
            (!voice.is_empty())
                .then(|| network.hear(&codec.encode(settings.voice_limit.heard(voice))))
        };
        let texts = network.read(texts, &mut self.text_graphs);
        let requests: Vec<_> = texts.into_iter().zip(voices.iter().map(hear)).collect();
        let draw = |&seed| rows::noise(seed, &[settings.frames, config.latent_dim]);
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
        let (earlier, failed) = (self.leaving.take(), self.queue_work());
        // A CPU has done the work already.
        let earlier =
            earlier.or_else(|| self.leaving.take_if(|_| self.model.backend.gpu.is_none()));
        let finished = earlier.map(|(chunk, wave)| rows::with_audio(chunk, &wave.wait()));
        finished.into_iter().chain(failed).collect()
    }

    fn cancel(&mut self, key: u64) {
        self.leaving.take_if(|(chunk, _)| chunk.key == key);
        self.batch.take_if(|batch| {
            batch.requests.retain(|request| request.key != key);
            batch.requests.is_empty()
        });
    }
}

/// Fails if the speech outlasts the latent, or gives a warning where the user chose its length.
fn check_ending(model: &Irodori, moments: &Moments) -> Result<Option<String>, String> {
    let Irodori { settings, codec_config, is_random, .. } = model;
    if *is_random || settings.is_forced || !moments.never_ends() {
        return Ok(None);
    }
    let seconds = settings.samples as f64 / f64::from(codec_config.sample_rate);
    let what = format!("the speech was cut off at the limit of {seconds} s");
    let way_out = "split the text, or set the limit with --seconds";
    limits::cut_short(settings.is_length_users, what, way_out).map(Some)
}

/// `None` if the latent has overflowed. One that is flat from its start is kept whole.
pub(super) fn samples_kept(model: &Irodori, moments: &Moments) -> Option<i64> {
    let (settings, hop) = (&model.settings, model.codec_config.hop());
    let cut = Some(moments.flat_from() as i64 * hop).filter(|&cut| settings.trims && cut > 0);
    moments.are_finite().then(|| cut.map_or(settings.samples, |cut| cut.min(settings.samples)))
}
