//! Turns a flow's steps into a chain: each one built, each model loaded, and all given their sites.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pipeline_audio::{Channel, Features};
use pipeline_datasets::Columns;
use pipeline_datasets::input::is_pattern;
use pipeline_flow::{Flow, Input, Layout, Prompt, Sink, Site as Wanted, Source, StepSpec};
use pipeline_runtime::models::shape_of;
use pipeline_runtime::scheduler::Site;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::ModelInfo;

use super::Engine;
use super::sites::Group;
use crate::chain::{Chain, Sql, Stage, check_options};
use crate::error::{Error, Result};
use crate::reading::note_needs;
use crate::sql_steps;
use crate::steps::infer::Infer;
use crate::threads::blocking;
use crate::voice::Voices;

/// A flow's steps, ready to run. It says what its models said of themselves.
#[derive(Debug, Clone)]
pub struct LoadedSteps {
    pub(crate) chain: Arc<Chain>,
    pub(crate) voices: Voices,
    columns: Columns,
}

impl LoadedSteps {
    /// Each model's spec, with its device settled, and what the model said of itself.
    pub fn models(&self) -> impl Iterator<Item = (&ModelSpec, &ModelInfo)> {
        self.chain.models().map(|infer| (&infer.spec, &infer.info))
    }

    /// How an input is to be read for these steps: as audio or as prompts, and with which voices.
    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    /// What is decoded for the first step. `None` if that step takes only text.
    pub fn first_features(&self) -> Option<&Features> {
        self.chain.first_features()
    }

    /// Whether every row that goes in comes out once.
    pub fn keeps_rows(&self) -> bool {
        self.chain.keeps_rows()
    }

    /// Whether a row that goes in may come out as several.
    pub fn splits_rows(&self) -> bool {
        self.chain.splits_rows()
    }

    /// A number that is equal for prompts which the first model wants in one batch.
    pub fn shape(&self, prompt: &Prompt) -> u64 {
        self.chain.models().next().map_or(0, |infer| shape_of(&infer.info, &prompt.columns))
    }
}

/// All that a chain depends on, besides the engine's placement.
#[derive(PartialEq)]
struct Recipe {
    steps: Vec<StepSpec>,
    /// A job's `--where`, which is one more step.
    filter: Option<String>,
    seed: u64,
    channel: Channel,
    voices: Vec<PathBuf>,
}

/// A chain that an engine keeps, so that a flow's later runs start at once.
pub(super) struct Loaded {
    recipe: Recipe,
    chain: Arc<Chain>,
    voices: Voices,
}

impl Engine {
    /// Loads a flow's models where the placement has them, unless that has been done. A run does
    /// this by itself; call it to time the loading apart, or to learn what the models take and make.
    ///
    /// # Errors
    /// If a step is unknown or its SQL is wrong, a model can't be loaded, or an option means nothing to its model.
    pub async fn load(&self, flow: &Flow) -> Result<LoadedSteps> {
        let Flow { source, steps, seed, sink } = flow;
        let filter = if let Sink::Shards(output) = sink { output.filter.clone() } else { None };
        let recipe = Recipe {
            steps: steps.clone(),
            filter: filter.clone(),
            seed: *seed,
            channel: source.channel,
            voices: source.voices.clone(),
        };
        let mut loaded = self.0.loaded.lock().await;
        let index = loaded.iter().position(|known| known.recipe == recipe).unwrap_or(loaded.len());
        if index == loaded.len() {
            self.check_steps(steps).await?;
            let last_filter = |sql| sql_steps::build(&StepSpec::Where(sql), "--where".into());
            let last_filter = filter.map(last_filter).transpose()?;
            let paths = source.voices.clone();
            let voices = match paths.is_empty() {
                true => Voices::default(),
                false => blocking(move || Voices::open(&paths)).await?,
            };
            if let (Input::Path(path), Some(_)) = (&source.input, flow.models().next()) {
                check_input_exists(path)?;
            }
            let usual_voice = voices.locations().into_iter().next();
            let models = self.load_models(steps, 0).await?;
            let mut chain = self.chain_of(steps, &models, *seed, source.channel, usual_voice)?;
            let last_site = chain.stages.last().map_or(0, |stage| stage.site);
            chain.stages.extend(last_filter.map(|sql| Stage::of_sql(sql, last_site)));
            check_options(chain.models())?;
            let mut columns = chain.columns(&source.columns, &voices)?;
            note_needs(&mut columns, &chain, sink);
            self.find_outputs(&mut chain, &Source { columns, ..source.clone() }).await?;
            chain.unheard_path().into_iter().for_each(&**self.notices());
            loaded.push(Loaded { recipe, chain: Arc::new(chain), voices });
        }
        let Loaded { chain, voices, .. } = &loaded[index];
        let mut columns = chain.columns(&source.columns, voices)?;
        note_needs(&mut columns, chain, &flow.sink);
        let chain = match source.steps_done {
            0 => Arc::clone(chain),
            done => Arc::new(Chain { done, ..Chain::clone(chain) }),
        };
        Ok(LoadedSteps { chain, voices: voices.clone(), columns })
    }

    /// Finds what is wrong with the steps that are no models, since a slip should not cost a download.
    async fn check_steps(&self, steps: &[StepSpec]) -> Result<()> {
        let mut named = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            match step {
                StepSpec::Use { name, settings } => {
                    let checked = self.0.steps.check_use(name, settings);
                    checked.map_err(|cause| Error::Settings(format!("step {index}: {cause}")))?;
                    let step = self.0.steps.read(name, &settings.to_string());
                    named.push(step.map_err(Error::Settings)?);
                }
                StepSpec::Where(_) | StepSpec::Set(_) | StepSpec::Select(_) => {
                    sql_of(index, step)?;
                }
                StepSpec::Decode(_) | StepSpec::Model(_) => {}
            }
        }
        for step in named {
            blocking(move || step.get_ready()).await?;
        }
        Ok(())
    }

    /// Loads a SQL call's steps, whose models are the placement's from number `first_model` on.
    pub(crate) async fn load_part(
        &self,
        steps: &[StepSpec],
        first_model: usize,
        seed: u64,
    ) -> Result<Chain> {
        self.chain_of(
            steps,
            &self.load_models(steps, first_model).await?,
            seed,
            Channel::Mean,
            None,
        )
    }

    pub(crate) fn chain_without_models(&self, steps: &[StepSpec]) -> Result<Chain> {
        self.chain_of(steps, &[], 0, Channel::Mean, None)
    }

    /// `channel` is what the steps hear of the rows' own files.
    fn chain_of(
        &self,
        steps: &[StepSpec],
        models: &[(Site, ModelSpec, ModelInfo)],
        seed: u64,
        mut channel: Channel,
        usual_voice: Option<String>,
    ) -> Result<Chain> {
        let model_sites = Vec::from_iter(models.iter().map(|(site, ..)| site));
        let mut sites = vec![self.decoding_site(&model_sites)?];
        let mut models = models.iter().cloned();
        let mut stages: Vec<Stage> = Vec::new();
        // A step that is no model runs beside the one before it.
        let mut site = 0;
        for (index, step) in steps.iter().enumerate() {
            let stage = match step {
                StepSpec::Decode(features) => {
                    features.validate().map_err(|error| Error::Settings(error.to_string()))?;
                    Stage::decoding(features.clone(), site)
                }
                StepSpec::Use { name, settings } => {
                    let step =
                        self.0.steps.read(name, &settings.to_string()).map_err(Error::Settings)?;
                    Stage::named(step, channel, site)
                }
                StepSpec::Where(_) | StepSpec::Set(_) | StepSpec::Select(_) => {
                    Stage::of_sql(sql_of(index, step)?, site)
                }
                StepSpec::Model(_) => {
                    let Some((own_site, spec, info)) = models.next() else { break };
                    // With nothing to decode first, the rows set out where they are first needed.
                    let is_first = stages.iter().all(|stage| stage.sql().is_some());
                    if is_first && info.takes_audio.is_none() {
                        sites.clear();
                    }
                    site = self.next_site(&mut sites, site, own_site)?;
                    Stage::of_model(
                        Infer::new(spec, info, seed, usual_voice.clone()),
                        channel,
                        site,
                    )?
                }
            };
            // Audio that a model makes is mono.
            if stage.makes_audio() {
                channel = Channel::Mean;
            }
            stages.push(stage);
        }
        let mut chain = Chain { stages, sites, writer_site: site, done: 0 };
        chain.check()?;
        // Workers that run models for others then need no way to the output.
        let makes_media = chain.makes_audio() || chain.makes_frames();
        let is_on_workers = chain.sites[site] != self.client_site();
        if self.placement().mode.layout == Layout::Split && is_on_workers && !makes_media {
            chain.writer_site = 0;
        }
        let mode = self.placement().mode;
        let is_apart = matches!(mode.layout, Layout::Feed | Layout::Split);
        if is_apart && chain.first_features().is_none() && chain.file_features().is_some() {
            let first = chain.stages.iter().find(|stage| stage.sql().is_none());
            let does = match first.is_some_and(Stage::decodes_itself) {
                true => "decodes its own audio",
                false => "takes no audio",
            };
            self.notices()(format!(
                "the first step {does}, so {mode} has nothing to decode apart from the models"
            ));
        }
        chain.warnings().for_each(&**self.notices());
        Ok(chain)
    }

    /// The index of `wanted` among `sites`, for a step that follows one at index `previous`.
    fn next_site(&self, sites: &mut Vec<Site>, previous: usize, wanted: Site) -> Result<usize> {
        let client = self.client_site();
        if sites.get(previous) == Some(&client) && wanted != client {
            return Err(Error::Settings(
                "a step on the client can't be followed by a model on workers, since workers don't read from \
                 the client; start a worker on this machine, and put that step there"
                    .into(),
            ));
        }
        Ok(sites.iter().position(|known| *known == wanted).unwrap_or_else(|| {
            sites.push(wanted);
            sites.len() - 1
        }))
    }

    /// Each model's site, spec and info, in order. Models that want the same site load together.
    async fn load_models(
        &self,
        steps: &[StepSpec],
        first_model: usize,
    ) -> Result<Vec<(Site, ModelSpec, ModelInfo)>> {
        let placement = self.placement();
        let models = steps.iter().filter_map(StepSpec::model).enumerate();
        let wanted = |index: usize| {
            placement
                .models
                .get(first_model + index)
                .map_or(Wanted::Auto, |model| model.site.clone())
        };
        let mut loaded = vec![None; models.clone().count()];
        while let Some(first) = loaded.iter().position(Option::is_none) {
            let alike =
                Vec::from_iter(models.clone().filter(|&(index, _)| wanted(index) == wanted(first)));
            let specs = alike
                .iter()
                .map(|&(index, model)| placement.spec(first_model + index, model))
                .collect();
            let Group { site, specs, infos } = self.load_group(&wanted(first), specs).await?;
            if infos.len() != specs.len() {
                return Err(Error::Cluster("a worker has not loaded all its models".into()));
            }
            for (((index, _), spec), info) in alike.into_iter().zip(specs).zip(infos) {
                loaded[index] = Some((site.clone(), spec, info));
            }
        }
        Ok(loaded.into_iter().flatten().collect())
    }
}

/// The flow's step number `index`, which is one of SQL.
fn sql_of(index: usize, step: &StepSpec) -> Result<Sql> {
    let kind = match step {
        StepSpec::Set(_) => "set",
        StepSpec::Select(_) => "select",
        _ => "where",
    };
    sql_steps::build(step, format!("step {index} ({kind})"))
}

/// Models load before the input is opened, and a slip in its name should not cost a download.
fn check_input_exists(path: &Path) -> Result<()> {
    if path.to_str().is_some_and(|text| text.contains("://") || is_pattern(text)) {
        return Ok(());
    }
    path.metadata()
        .map(drop)
        .map_err(|error| Error::Storage(format!("{}: {error}", path.display())))
}
