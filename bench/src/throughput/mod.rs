//! `pipeline bench throughput`: offline requests to a generating model, as SGLang measures them.

mod files;
mod manifest;
mod measure;
mod profiles;
mod record;
mod render;
mod requests;
mod results;
mod text_file;
mod vbench;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pipeline_operators::inference::{MemoryEstimate, Prompt, Values, Voices};
use pipeline_operators::{Columns, ModelSpec};

use self::files::Folder;
use self::measure::Run;
use self::record::Outcome;
pub use self::record::Record;
use self::requests::{Requests, SIZE, STEPS};
use self::results::{Configuration, Line, Metadata, Results};
use crate::inference::budget::Budget;
use crate::inference::record::{Verdict, Workload, quote_failure};
use crate::inference::speech;
use crate::inference::stand::{Loaded, Stand};
use crate::progress::Progress;
use crate::record::{Head, Status};

/// What SGLang calls the task of a model that makes video from text.
const VIDEO_TASK: &str = "ModelTaskType.T2V";
/// Asking what a model needs starts a process.
const SIZES_TRIED: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dataset {
    Random,
    Vbench,
}

/// What is `None` has its default.
pub struct Options {
    /// Its options have the size, the steps and the like.
    pub model: ModelSpec,
    /// As it was typed.
    pub model_path: String,
    pub voices: Vec<PathBuf>,
    pub seed: u64,
    pub dataset: Dataset,
    pub dataset_path: Option<PathBuf>,
    pub task_name: String,
    pub num_prompts: Option<usize>,
    pub batch_size: usize,
    /// JSON.
    pub profiles: Option<String>,
    pub profile_seed: i64,
    pub manifest: Option<PathBuf>,
    /// Settings that do nothing here, and that SGLang's record has for each request.
    pub echoed: Values,
    pub skips_warm_up: bool,
    pub output_file: Option<PathBuf>,
    pub save_output_dir: Option<PathBuf>,
    pub shows_progress: bool,
    pub is_quick: bool,
    pub threads: Option<usize>,
}

struct Benchmark {
    options: Options,
    requests: Requests,
    voices: Voices,
    folder: Arc<Folder>,
    stand: Stand,
    workload: Workload,
    outcome: Outcome,
}

/// # Errors
/// If the model or a file is unusable. A request that fails is counted in the record.
pub async fn run(mut options: Options) -> Result<Record> {
    let (head, voices) = (Head::new("throughput"), Voices::open(&options.voices)?);
    let requests = Requests::of(&mut options).await?;
    // Before the model loads, so that a slip in a name doesn't cost the whole run.
    let folder = Arc::new(Folder::new(options.save_output_dir.as_deref())?);
    let named = |path: &PathBuf| format!("--output-file {}", path.display());
    let open =
        |path| File::options().create(true).append(true).open(path).with_context(|| named(path));
    let output = options.output_file.as_ref().map(open).transpose()?;

    let stand = Stand::here(options.model.device, options.threads, options.is_quick).await?;
    options.model = speech::place(&options.model, options.batch_size, &[]);
    // A request that is too large for the device must fail alone.
    (options.model.device, options.model.halves_batch) = (stand.budget.device, true);
    let models = std::slice::from_ref(&options.model);
    let workload = Workload::new(requests.file.as_deref(), models, options.seed, &voices);
    let outcome = Outcome {
        mode: if options.batch_size == 1 { "serial" } else { "batched" },
        rows: requests.all.len() as u64,
        ..Outcome::default()
    };
    let mut benchmark = Benchmark { options, requests, voices, folder, stand, workload, outcome };
    benchmark.outcome.verdict = match benchmark.measure().await {
        Ok(verdict) => verdict,
        Err(error) => Verdict::of_failure(error, false)?,
    };
    let Benchmark { options, stand, workload, outcome, .. } = benchmark;
    if let Some((mut file, line)) = output.zip(outcome.report.as_ref()) {
        // In one write, so that the lines of runs side by side don't mix.
        file.write_all((serde_json::to_string(line)? + "\n").as_bytes())
            .context("--output-file")?;
    }
    let (gpus, dataset) = (stand.gpus().await?, options.dataset.name());
    Ok(Record { head, gpus, workload, results: [outcome], dataset })
}

impl Dataset {
    fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::Vbench => "vbench",
        }
    }
}

impl Benchmark {
    /// What the model needs for the largest of the requests' sizes that it takes and has room for,
    /// or else why there is none.
    fn fit(&self) -> Result<(Option<MemoryEstimate>, Option<Verdict>)> {
        let Options { model, .. } = &self.options;
        let Some(usual) = Budget::needs(model)? else { return Ok((None, None)) };
        let sizes = self.requests.all.iter().filter_map(requests::size);
        let sizes: BTreeSet<_> = sizes.map(|size| (size.iter().product::<u64>(), size)).collect();
        let mut skip_reason = None;
        for (_, size) in sizes.iter().rev().take(SIZES_TRIED).chain(sizes.first()) {
            let mut sized = model.clone();
            sized
                .default_options
                .extend(SIZE.into_iter().zip(size).map(|(name, it)| (name.into(), it.to_string())));
            let Ok(needs) = Budget::needs(&sized) else { continue };
            skip_reason = self.stand.skip_reason(needs.as_ref(), &sized);
            if skip_reason.is_none() {
                return Ok((needs, None));
            }
        }
        let skip_reason = skip_reason.or(self.stand.skip_reason(Some(&usual), model));
        Ok((Some(usual), skip_reason))
    }

    async fn measure(&mut self) -> Result<Verdict> {
        let (needs, skip_reason) = self.fit()?;
        if let Some(skip_reason) = skip_reason {
            return Ok(skip_reason);
        }
        let Options { model, batch_size, seed, shows_progress, .. } = &self.options;
        if let Some((row_s, load_s)) = self.stand.cpu_times_s(needs.as_ref()) {
            let count = self.requests.all.len();
            self.stand.announce(load_s + row_s * (count + count.min(*batch_size)) as f64);
        }
        let mut spec = model.clone();
        // A speech model's timing is for one stream, and waits for the device.
        if needs.is_none_or(|needs| needs.family == "wan") {
            spec.default_options.insert("timing".into(), "true".into());
        }
        let mut progress = Progress::new("throughput".into()).hidden_if(!shows_progress);
        let loaded = self.stand.load(spec, *seed, &mut progress).await?;
        self.outcome.load_s = Some(loaded.load_s);
        self.workload.add_offers(model, &loaded.info);
        let verdict = self.time(&loaded, progress).await;
        loaded.inference.unload().await?;
        verdict
    }

    async fn time(&mut self, loaded: &Loaded, progress: Progress) -> Result<Verdict> {
        let Self { options, requests, stand, outcome, .. } = self;
        let columns = loaded.inference.columns(&Columns::default(), &self.voices)?;
        ensure!(
            columns.are_prompts,
            "this benchmark is for a model that generates from text, and {} takes audio",
            options.model.name
        );
        let template = speech::one_row(&columns, "a prompt")?;
        let mut run = Run::new(loaded, template, &requests.all, options.batch_size, progress);
        let batches = run.batch_count();
        // What loading took for a moment is not the model's memory, and what a warm-up captures is.
        loaded.inference.usage(true).await?;
        if !options.skips_warm_up {
            let start = Instant::now();
            let announce = |batch_s| stand.announce(batch_s * batches as f64);
            outcome.cold_batches = Some(run.warm_up(announce).await?);
            outcome.warm_up_s = Some(start.elapsed().as_secs_f64());
        }
        let answers = run.time(&self.folder).await?;
        let usage = loaded.inference.usage(false).await?;
        let peak_bytes =
            usage.iter().filter_map(|it| it.peak_gpu_bytes.or(it.peak_memory_bytes)).sum();
        (outcome.memory, outcome.batches) = (stand.memory(&loaded.inference).await?, batches);

        let echo = |mut request: Prompt| {
            request.columns.extend(options.echoed.clone());
            request
        };
        let asked = std::mem::take(&mut requests.all).into_iter().map(echo).collect();
        let results = Results::new(asked, answers, peak_bytes);
        (outcome.errors, outcome.samples_per_s) =
            (results.failed_requests, Some(results.requests_per_second));
        let errors = results.request_results.iter().filter(|it| !it.error.is_empty());
        errors.for_each(|it| quote_failure(&mut outcome.failures, &it.error));
        let verdict = match results.successful_requests {
            0 => Verdict::new(Status::Error, "every request failed"),
            _ => Verdict::default(),
        };
        self.outcome.report = Some(self.line(loaded, results));
        Ok(verdict)
    }

    fn line(&self, Loaded { info, .. }: &Loaded, results: Results) -> Line {
        let (options, Requests { settings, file, manifest_sha256, .. }) =
            (&self.options, &self.requests);
        let manifest = file.as_ref().filter(|_| options.manifest.is_some());
        let metadata = Metadata {
            timestamp: chrono::Local::now().format("%Y-%m-%dT%H:%M:%S").to_string(),
            model_path: options.model_path.clone(),
            task_type: if info.makes_frames {
                VIDEO_TASK.into()
            } else {
                options.task_name.clone()
            },
            backend: "engine",
            request_manifest: manifest.map(|path| path.display().to_string()),
            request_manifest_sha256: manifest_sha256.clone(),
            engine: concat!("pipeline ", env!("CARGO_PKG_VERSION")),
            random_weights: options.model.random_weights,
            device: info.device,
            dtype: info.precision,
        };
        let configuration = Configuration {
            num_inference_steps: settings[STEPS].clone(),
            guidance_scale: settings["guidance_scale"].clone(),
            seed: options.seed,
            batch_size: options.batch_size,
            num_prompts: results.request_results.len(),
            resolution: SIZE.map(|name| settings[name].to_string()).join("x"),
            dataset: manifest.map_or(options.dataset.name(), |_| "request_manifest"),
            save_output_dir: self.folder.kept().map(|path| path.display().to_string()),
        };
        Line { metadata, configuration, results }
    }
}
