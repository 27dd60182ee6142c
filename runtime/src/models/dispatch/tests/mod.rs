//! The dispatcher's tests, and what they share.

mod batches;
mod failures;

use std::time::Duration;

use pipeline_stage::{Device, ModelSpec};

use super::simulation::{Act, Call, Simulation, answer};

const SECOND: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(20);

/// A Python stage with batches of four.
fn spec() -> ModelSpec {
    let mut spec = ModelSpec::new("python:simulated:Stage");
    spec.device = Device::Cpu;
    spec.batch_size = Some(4);
    spec.timeout = TIMEOUT;
    spec
}

fn loaded(spec: ModelSpec, behaviour: impl FnMut(&Call) -> Act + 'static) -> Simulation {
    let mut simulation = Simulation::new(spec, behaviour);
    simulation.load().unwrap();
    simulation
}

/// Runs every row to its end, and returns those that failed with their causes. The others must
/// have their own answers.
fn failures(simulation: &mut Simulation) -> Vec<(u64, String)> {
    simulation.finish().unwrap();
    let mut failures = Vec::new();
    for (&key, result) in &simulation.results {
        match result {
            Ok(text) => assert_eq!(*text, answer(key)),
            Err(cause) => failures.push((key, cause.clone())),
        }
    }
    failures
}
