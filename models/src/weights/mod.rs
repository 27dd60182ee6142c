//! A model's tensors by name: from its files, or from a seed.
//!
//! A network is built twice. The first time it gets no data, and only shows what it will ask for,
//! so that every fault in a checkpoint is found at once and from the files' headers.

mod files;
mod hub;
mod pickle;
mod safetensors;
mod torch_archive;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tch::Tensor;
use twox_hash::XxHash3_128;

pub(crate) use self::files::Files;
pub(crate) use self::hub::is_plain_name;
use self::safetensors::{Entry, Header, read_header};
use crate::backend::Backend;

const SINGLE: &str = "model.safetensors";
const ARCHIVE: &str = "pytorch_model.bin";
const LISTED_EXTRAS: usize = 8;
/// How much of each tensor goes into the revision.
const DIGESTED_BYTES: usize = 256;

/// Called now and then during slow work, to show that it is going on.
pub(crate) type Heartbeat = Arc<dyn Fn() + Send + Sync>;

pub(crate) fn no_heartbeat() -> Heartbeat {
    Arc::new(|| ())
}

/// `start` is a weight file's first eight bytes.
fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    ensure!(start != b"version ", "this is a Git LFS pointer; run `git lfs pull`");
    Ok(())
}

fn index_of(name: &str) -> String {
    format!("{name}.index.json")
}

/// Whether there is the file `name`, or an index of its shards.
fn has_weights(files: &Files, name: &str) -> Result<bool> {
    let index = index_of(name);
    Ok(files.at_hand(&index).is_some() || files.has(name)? || files.has(&index)?)
}

fn shards_of(files: &Files, folder: &str, name: &str) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let single = format!("{folder}{name}");
    let listing = index_of(&single);
    let is_sharded = files.at_hand(&single).is_none() && files.at_hand(&listing).is_some();
    if !is_sharded && files.has(&single)? {
        return Ok(vec![single]);
    }
    let index: Index = files.json(&listing)?.with_context(|| {
        format!("it has no {single}; save_pretrained writes that from other formats")
    })?;
    let names = index.weight_map.into_values().collect::<BTreeSet<_>>();
    if let Some(shard) = names.iter().find(|shard| !is_plain_name(shard)) {
        bail!("{listing} names {shard:?}, which is no file beside it");
    }
    Ok(names.iter().map(|shard| format!("{folder}{shard}")).collect())
}

/// The headers of a model's weight files.
pub(crate) struct Checkpoint<'a> {
    files: &'a Files,
    shards: Vec<String>,
    /// What the first file holds besides its tensors.
    pub(crate) metadata: Value,
    /// With the index of its shard.
    entries: BTreeMap<String, (usize, Entry)>,
}

impl<'a> Checkpoint<'a> {
    /// What transformers' `save_pretrained` writes, now or before it used safetensors.
    pub(crate) fn open(files: &'a Files) -> Result<Self> {
        // An archive that is at hand is no reason to ask the Hub for what it would rather have.
        let is_at_hand =
            |name: &str| [name, &index_of(name)].iter().any(|it| files.at_hand(it).is_some());
        let has_only_archive = !is_at_hand(SINGLE)
            && (is_at_hand(ARCHIVE)
                || !has_weights(files, SINGLE)? && has_weights(files, ARCHIVE)?);
        match has_only_archive {
            true => Self::of_archives(files, shards_of(files, "", ARCHIVE)?),
            false => Self::open_in(files, "", SINGLE),
        }
    }

    /// The file `name`, or the shards that its index lists. A `folder` ends in a slash.
    pub(crate) fn open_in(files: &'a Files, folder: &str, name: &str) -> Result<Self> {
        let shards = shards_of(files, folder, name)?;
        Self::of_headers(files, shards, |shard| {
            read_header(|len| files.head(shard, len)).context(shard.to_string())
        })
    }

    fn of_headers(
        files: &'a Files,
        shards: Vec<String>,
        header_of: impl Fn(&str) -> Result<Header>,
    ) -> Result<Self> {
        let (mut entries, mut metadata) = (BTreeMap::new(), None);
        for (index, shard) in shards.iter().enumerate() {
            let header = header_of(shard)?;
            metadata.get_or_insert(header.metadata);
            entries.extend(header.entries.into_iter().map(|(name, entry)| (name, (index, entry))));
        }
        Ok(Self { files, shards, metadata: metadata.unwrap_or_default(), entries })
    }

    /// What `torch.save` wrote. It has no header, so the whole file is downloaded.
    pub(crate) fn open_archive(files: &'a Files, name: &str) -> Result<Self> {
        Self::of_archives(files, vec![name.into()])
    }

    fn of_archives(files: &'a Files, shards: Vec<String>) -> Result<Self> {
        Self::of_headers(files, shards, |name| {
            let path = files.get(name)?.with_context(|| format!("it has no {name}"))?;
            torch_archive::read_header(File::open(path)?).context(name.to_string())
        })
    }

    pub(crate) fn is_in(files: &Files) -> Result<bool> {
        Ok(Self::has_safetensors(files)? || has_weights(files, ARCHIVE)?)
    }

    pub(crate) fn has_safetensors(files: &Files) -> Result<bool> {
        has_weights(files, SINGLE)
    }

    /// Gives each tensor the name that `rename` returns, or else leaves it out.
    pub(crate) fn renamed(self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let entries =
            self.entries.into_iter().filter_map(|(name, entry)| Some((rename(&name)?, entry)));
        Self { entries: entries.collect(), ..self }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[i64]> {
        Some(&self.entries.get(name)?.1.shape)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Fails with every tensor that `build` asks for in vain. Returns a warning of unused ones.
    pub(crate) fn check<T>(&self, build: impl Fn(&Weights<'_>) -> T) -> Result<Option<String>> {
        let asked = asked_by(build);
        let fault = |(name, wanted): (&String, &Option<Vec<i64>>)| {
            let wanted = wanted.as_ref()?;
            match self.entries.get(name) {
                None => Some(format!("{name} is missing; it should be {wanted:?}")),
                Some((_, entry)) if entry.shape != *wanted => {
                    Some(format!("{name} is {:?}, and should be {wanted:?}", entry.shape))
                }
                Some((_, entry)) if entry.kind().is_none() => {
                    Some(format!("{name} holds {}, and should hold floats", entry.dtype))
                }
                Some(_) => None,
            }
        };
        let faults: Vec<String> = asked.iter().filter_map(fault).collect();
        if !faults.is_empty() {
            bail!("its weights don't fit its config:\n  {}", faults.join("\n  "));
        }
        let ignored: Vec<&String> = asked.keys().filter(|name| name.ends_with('.')).collect();
        let extra: Vec<&str> = self
            .entries
            .keys()
            .filter(|name| !asked.contains_key(*name))
            .filter(|name| !ignored.iter().any(|prefix| name.starts_with(*prefix)))
            .map(String::as_str)
            .collect();
        let more = extra.len().saturating_sub(LISTED_EXTRAS);
        let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
        let listed = extra[..extra.len() - more].join(", ");
        Ok((!extra.is_empty()).then(|| format!("extra tensors are not used: {listed}{rest}")))
    }

    /// Builds a network that has passed [`Checkpoint::check`]. Also returns the weights' revision.
    pub(crate) fn load<T>(
        &self,
        backend: Backend,
        heartbeat: &Heartbeat,
        build: impl Fn(&Weights<'_>) -> T,
    ) -> Result<(T, String)> {
        let open = |shard: &String| -> Result<File> {
            Ok(File::open(self.files.get(shard)?.with_context(|| format!("{shard} is missing"))?)?)
        };
        let shards = self.shards.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut digest = XxHash3_128::new();
        for (shard, Entry { data_offsets: [start, end], .. }) in self.entries.values() {
            let mut bytes = vec![0; DIGESTED_BYTES.min((end - start) as usize)];
            shards[*shard].read_exact_at(&mut bytes, *start)?;
            digest.write(&bytes);
        }
        let source = Source::Files(self, shards, heartbeat);
        let network = build(&Weights { source: &source, backend, prefix: String::new() });
        Ok((network, format!("{:032x}", digest.finish_128())))
    }
}

/// Builds a network whose weights are drawn on its device, and are the same each time.
pub(crate) fn random<T>(backend: Backend, build: impl Fn(&Weights<'_>) -> T) -> T {
    tch::manual_seed(0);
    build(&Weights { source: &Source::Random, backend, prefix: String::new() })
}

/// Writes a checkpoint of random weights, so that a test can load the same ones on any device.
#[cfg(test)]
pub(crate) fn save_random<T>(folder: &std::path::Path, build: impl Fn(&Weights<'_>) -> T) {
    let asked = asked_by(build);
    let tensors: Vec<_> = random(Backend::CPU, |weights| {
        let shapes = asked.iter().filter_map(|(name, shape)| Some((name, shape.as_ref()?)));
        shapes.map(|(name, shape)| (name, weights.get(name, shape))).collect()
    });
    Tensor::write_safetensors(&tensors, folder.join(SINGLE)).unwrap();
}

/// How many values a network's weights have.
pub(crate) fn count<T>(build: impl Fn(&Weights<'_>) -> T) -> u64 {
    asked_by(build).into_values().flatten().map(|it| it.iter().product::<i64>() as u64).sum()
}

fn asked_by<T>(build: impl Fn(&Weights<'_>) -> T) -> BTreeMap<String, Option<Vec<i64>>> {
    let source = Source::Nothing(RefCell::default());
    build(&Weights { source: &source, backend: Backend::CPU, prefix: String::new() });
    let Source::Nothing(asked) = source else { unreachable!() };
    asked.into_inner()
}

enum Source<'a> {
    /// Notes what is asked for. A tensor with no shape may be there or not.
    Nothing(RefCell<BTreeMap<String, Option<Vec<i64>>>>),
    Random,
    Files(&'a Checkpoint<'a>, Vec<File>, &'a Heartbeat),
}

/// The tensors whose names start in one way.
#[derive(Clone)]
pub(crate) struct Weights<'a> {
    source: &'a Source<'a>,
    pub(crate) backend: Backend,
    prefix: String,
}

impl Weights<'_> {
    pub(crate) fn under(&self, part: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{part}.", self.prefix), ..*self }
    }

    /// The same tensors, in f32.
    pub(crate) fn exact(&self) -> Self {
        self.on(self.backend.exact())
    }

    pub(crate) fn on(&self, backend: Backend) -> Self {
        Self { backend, ..self.clone() }
    }

    pub(crate) fn get(&self, name: &str, shape: &[i64]) -> Tensor {
        let (name, backend) = (format!("{}{name}", self.prefix), self.backend);
        match self.source {
            Source::Nothing(asked) => {
                asked.borrow_mut().insert(name, Some(shape.into()));
                Tensor::new()
            }
            Source::Random => {
                // These keep activations near 1, so that the hardware sees lifelike numbers.
                let (mean, spread) = match shape {
                    _ if name.ends_with("norm.weight") || name.ends_with("alpha") => (1.0, 0.02),
                    _ if name.ends_with("weight_g") => (0.5, 0.02),
                    [] => (0.2, 0.0),
                    [_] => (f64::from(name.ends_with("weight")), 0.02),
                    _ => (0.0, (shape[1..].iter().product::<i64>() as f64).powf(-0.5)),
                };
                backend.empty(shape).normal_(mean, spread)
            }
            Source::Files(checkpoint, shards, heartbeat) => {
                let (shard, entry) = &checkpoint.entries[&name];
                let read = |start: u64, len: u64| {
                    heartbeat();
                    let mut bytes = vec![0; len as usize];
                    if let Err(error) = shards[*shard].read_exact_at(&mut bytes, start) {
                        panic!("{}: {error}", checkpoint.shards[*shard]);
                    }
                    bytes
                };
                entry.load(backend, read)
            }
        }
    }

    /// For a tensor that some checkpoints hold, and that is not needed. A name that ends in a dot
    /// stands for all that start with it.
    pub(crate) fn ignore(&self, name: &str) {
        if let Source::Nothing(asked) = self.source {
            asked.borrow_mut().insert(format!("{}{name}", self.prefix), None);
        }
    }

    /// Tensors made from others. Those have no data while a checkpoint is checked, so nor have these.
    pub(crate) fn derive<T: Default>(&self, make: impl FnOnce() -> T) -> T {
        if matches!(self.source, Source::Nothing(_)) { T::default() } else { make() }
    }
}
