//! What the models' tests share: golden tensors, and running a stream to its end.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;
use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};

use crate::backend::Backend;
use crate::backend::cuda::{Gpu, Graph};
use crate::options::Options;
use crate::probe::{Notes, record};

pub(crate) fn fixture(path: &str) -> String {
    format!("{}/../fixtures/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub(crate) fn json_fixture(path: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(path)).unwrap()).unwrap()
}

pub(crate) fn options(pairs: &[(&str, &str)]) -> Options {
    Options::new(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
}

pub(crate) fn on_gpu(kind: Kind) -> Backend {
    let gpu = Gpu::describe(0);
    gpu.use_new_stream();
    Backend { gpu: Some(gpu), kind }
}

fn exact(tensor: &Tensor) -> Tensor {
    tensor.to(Device::Cpu).to_kind(Kind::Double)
}

/// The norm of the difference, over that of `expected`.
pub(crate) fn relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    ((exact(actual) - exact(expected)).norm() / exact(expected).norm()).double_value(&[])
}

pub(crate) fn largest_error(actual: &Tensor, expected: &Tensor) -> f64 {
    (exact(actual) - exact(expected)).abs().max().double_value(&[])
}

pub(crate) fn row(key: u64, text: &str, audio: Vec<f32>) -> Row {
    let columns = [("text".into(), json!(text))].into_iter().collect();
    Row { key, seed: key as u32, num_samples: audio.len(), columns, audio, ..Row::default() }
}

/// Every chunk, in the order in which they came. Rows start as soon as there is room.
pub(crate) fn chunks(stream: &mut impl Model, mut rows: Vec<Row>) -> Vec<Chunk> {
    let (count, mut chunks) = (rows.len(), Vec::<Chunk>::new());
    while chunks.iter().filter(|chunk| chunk.is_last).count() < count {
        let new: Vec<Row> = rows.drain(..stream.room().min(rows.len())).collect();
        chunks.extend(if new.is_empty() { stream.step() } else { stream.admit(new) });
    }
    chunks
}

/// Each row's last chunk with all of its audio, in the order of their keys.
pub(crate) fn run(stream: &mut impl Model, rows: Vec<Row>) -> Vec<Chunk> {
    let mut whole = BTreeMap::<u64, Chunk>::new();
    for chunk in chunks(stream, rows) {
        let earlier = whole.remove(&chunk.key).unwrap_or_default();
        assert!(!earlier.is_last);
        whole.insert(chunk.key, Chunk { audio: [earlier.audio, chunk.audio].concat(), ..chunk });
    }
    whole.into_values().collect()
}

/// Takes the notes of one step after another, from a graph if there is to be one.
pub(crate) struct Stepper {
    is_graphed: bool,
    graph: Option<(Graph, Notes)>,
}

impl Stepper {
    pub(crate) fn new(is_graphed: bool) -> Self {
        Self { is_graphed, graph: None }
    }

    pub(crate) fn run(&mut self, mut step: impl FnMut()) -> Notes {
        let Some((graph, notes)) = &self.graph else {
            let notes = record(&mut step).1;
            self.graph = self.is_graphed.then(|| record(|| Graph::capture(step)));
            return notes;
        };
        graph.replay();
        notes
            .iter()
            .map(|(name, all)| (name.clone(), all.iter().map(Tensor::copy).collect()))
            .collect()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Within {
    Largest(f64),
    /// See [`relative_error`].
    Relative(f64),
    /// The largest difference, over the largest value.
    OfPeak(f64),
}

/// In f32, and in half precision.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub(crate) Within, pub(crate) Within);

pub(crate) const EQUAL: Limit = Limit(Within::Largest(0.0), Within::Largest(0.0));

/// Upstream's results for a tiny checkpoint.
pub(crate) struct Golden {
    pub(crate) backend: Backend,
    tensors: BTreeMap<String, Tensor>,
    unused: RefCell<BTreeSet<String>>,
    faults: RefCell<Vec<String>>,
}

impl Golden {
    pub(crate) fn open(model: &str, backend: Backend) -> Self {
        let tensors =
            Tensor::read_safetensors(fixture(&format!("{model}/golden.safetensors"))).unwrap();
        let unused = RefCell::new(tensors.iter().map(|(name, _)| name.clone()).collect());
        Self { backend, tensors: tensors.into_iter().collect(), unused, faults: RefCell::default() }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub(crate) fn get(&self, name: &str) -> Tensor {
        self.unused.borrow_mut().remove(name);
        self.tensors.get(name).expect(name).shallow_clone()
    }

    pub(crate) fn input(&self, name: &str) -> Tensor {
        self.get(name).to(self.backend.device())
    }

    pub(crate) fn compare(&self, name: &str, actual: &Tensor, expected: &Tensor, limit: Limit) {
        assert_eq!(actual.size(), expected.size(), "{name}");
        let (error, limit) = match if self.backend.kind == Kind::Float { limit.0 } else { limit.1 }
        {
            Within::Largest(limit) => (largest_error(actual, expected), limit),
            Within::Relative(limit) => (relative_error(actual, expected), limit),
            Within::OfPeak(limit) => {
                (largest_error(actual, expected) / expected.abs().max().double_value(&[]), limit)
            }
        };
        println!("{:?} {name} {error:.1e}", self.backend.kind);
        if error > limit || error.is_nan() {
            self.faults.borrow_mut().push(format!("{name} is off by {error}"));
        }
    }

    pub(crate) fn check(&self, name: &str, actual: &Tensor, limit: Limit) {
        self.compare(name, actual, &self.get(name), limit);
    }

    /// Theirs end in channels × time, perhaps cut short. Ours are time × channels, and padded.
    pub(crate) fn check_signal(&self, name: &str, actual: &Tensor, limit: Limit) {
        let expected = self.get(name);
        let [.., channels, steps] = expected.size()[..] else { panic!("{name} is no signal") };
        self.check(
            name,
            &actual.narrow(0, 0, steps).narrow(1, 0, channels).tr().reshape_as(&expected),
            limit,
        );
    }

    /// Fails if any tensor was off, or was not looked at and is not `excused`.
    pub(crate) fn finish(self, is_excused: impl Fn(&str) -> bool) {
        assert_eq!(self.faults.take(), [""; 0]);
        assert_eq!(
            Vec::from_iter(self.unused.take().into_iter().filter(|it| !is_excused(it))),
            [""; 0]
        );
    }
}
