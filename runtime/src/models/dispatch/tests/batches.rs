//! When batches are sent, and to which replica.

use tokio::sync::mpsc::unbounded_channel;

use super::*;
use crate::models::Burst;
use crate::models::dispatch::Event;

/// Each batch's keys, and the milliseconds until it was started on.
fn timeline(simulation: &mut Simulation) -> Vec<(Vec<u64>, u128)> {
    assert_eq!(failures(simulation), []);
    simulation.calls.iter().map(|call| (call.keys.clone(), call.time.as_millis())).collect()
}

#[test]
fn a_full_batch_goes_at_once_and_a_part_batch_after_the_longest_wait() {
    let mut spec = spec();
    spec.max_wait = Duration::from_millis(70);
    let mut simulation = loaded(spec, |_| Act::Finish);
    simulation.submit(0..6);
    assert_eq!(timeline(&mut simulation), [(vec![0, 1, 2, 3], 0), (vec![4, 5], 70)]);
}

#[test]
fn a_burst_is_waited_for_until_its_last_submission_and_no_longer() {
    let mut simulation = loaded(spec(), |_| Act::Finish);
    simulation.send(Event::Expect(Some(Burst { submissions: 2, even_batch: None })));
    simulation.submit(0..2);
    simulation.run_for(3 * SECOND);
    let last_arrival = simulation.time().as_millis();
    simulation.submit(2..3);
    assert_eq!(timeline(&mut simulation), [(vec![0, 1, 2], last_arrival)]);
}

#[test]
fn a_burst_whose_rest_never_comes_is_given_up() {
    let mut simulation = loaded(spec(), |_| Act::Finish);
    simulation.send(Event::Expect(Some(Burst { submissions: 2, even_batch: None })));
    simulation.submit(0..2);
    assert_eq!(timeline(&mut simulation), [(vec![0, 1], 10_000)]);
}

#[test]
fn an_even_burst_reaches_every_replica() {
    let mut spec = spec();
    spec.replicas = Some(2);
    let mut simulation = loaded(spec, |_| Act::Finish);
    simulation.send(Event::Expect(Some(Burst { submissions: 1, even_batch: Some(2) })));
    simulation.submit(0..4);
    simulation.finish().unwrap();
    let calls =
        Vec::from_iter(simulation.calls.iter().map(|call| (call.process, call.keys.clone())));
    assert_eq!(calls, [(0, vec![0, 1]), (1, vec![2, 3])]);
}

#[test]
fn a_busy_replica_has_one_batch_waiting_and_an_idle_one_takes_the_rest() {
    let mut spec = spec();
    spec.replicas = Some(2);
    let mut simulation =
        loaded(spec, |call| if call.process == 0 { Act::Hang } else { Act::Finish });
    simulation.submit(0..40);
    simulation.run_for(SECOND);
    assert_eq!(simulation.unstarted_batches(), 1);
    assert_eq!(simulation.results.len(), 40 - 2 * 4);
}

#[test]
fn a_held_replica_gets_every_row_and_is_not_taken_for_hung() {
    let mut simulation = loaded(spec(), |_| Act::Finish);
    simulation.send(Event::Hold { is_held: true });
    simulation.submit(0..18);
    simulation.send(Event::Usage { resets_peaks: false, asker: unbounded_channel().0 });
    simulation.run_for(2 * TIMEOUT);
    assert_eq!(simulation.unstarted_batches(), 5);
    simulation.send(Event::Hold { is_held: false });
    assert_eq!(failures(&mut simulation), []);
    assert_eq!(simulation.processes_started(), 1);
}

#[test]
fn abandoned_rows_are_never_started_on() {
    let mut simulation = loaded(spec(), |_| Act::Finish);
    simulation.submit(0..20);
    simulation.consumers.clear();
    simulation.send(Event::Abandoned);
    simulation.submit(20..24);
    simulation.run_for(TIMEOUT);
    assert!(simulation.calls.iter().flat_map(|call| call.keys.clone()).eq(20..24));
    assert_eq!(simulation.processes_started(), 1);
}

#[test]
fn a_stage_that_works_on_after_its_rows_are_abandoned_is_restarted() {
    let mut simulation = loaded(spec(), |_| Act::Hang);
    simulation.submit(0..4);
    simulation.run_for(SECOND);
    simulation.consumers.clear();
    simulation.send(Event::Abandoned);
    simulation.run_for(4 * SECOND);
    assert_eq!(simulation.processes_started(), 1);
    simulation.run_for(2 * SECOND);
    assert_eq!(simulation.processes_started(), 2);
}
