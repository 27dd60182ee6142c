//! Each line of the table of failures, and then all of them at once.

use pipeline_stage::protocol::Unreachable;

use super::*;
use crate::models::clock;
use crate::models::state::FaultKind;
use crate::models::testing::Random;

const ROWS: u64 = 24;
const BAD_ROW: u64 = 9;

/// A stage that has been given all its rows. It does `act` to the batches that are `afflicted`.
fn stage(act: Act, afflicted: impl Fn(&Call) -> bool + 'static) -> Simulation {
    let mut simulation =
        loaded(spec(), move |call| if afflicted(call) { act } else { Act::Finish });
    simulation.submit(0..ROWS);
    simulation
}

/// Only the one row that makes a stage do `act` must fail. Also returns that row's error.
fn with_bad_row(act: Act) -> (Simulation, String) {
    let mut simulation = stage(act, |call| call.keys.contains(&BAD_ROW));
    let (keys, causes): (Vec<_>, String) = failures(&mut simulation).into_iter().unzip();
    assert_eq!(keys, [BAD_ROW]);
    (simulation, causes)
}

#[test]
fn a_row_that_raises_is_found_by_halves_in_the_same_process() {
    let (simulation, cause) = with_bad_row(Act::Raise);
    assert_eq!(cause, "Raise");
    let tries = simulation.calls.iter().filter(|call| call.keys.contains(&BAD_ROW));
    assert_eq!(Vec::from_iter(tries.map(|call| call.keys.len())), [4, 2, 1]);
    assert_eq!(simulation.processes_started(), 1);
}

#[test]
fn a_row_whose_file_is_missing_fails_only_after_a_later_one_succeeds() {
    let (simulation, cause) = with_bad_row(Act::FailToReach(Unreachable::File));
    assert_eq!(cause, "FailToReach(File)");
    assert_eq!(simulation.calls.iter().filter(|call| call.keys == [BAD_ROW]).count(), 2);
}

#[test]
fn a_row_that_crashes_or_hangs_its_process_fails_alone() {
    assert_eq!(with_bad_row(Act::Crash).1, "this row keeps stopping the model: its process ended");
    assert!(with_bad_row(Act::Hang).1.contains("no progress for 20s"));
}

#[test]
fn a_process_that_crashes_once_is_restarted_and_fails_no_row() {
    let mut simulation = stage(Act::Crash, |call| call.process == 0 && call.rows_done == 8);
    assert_eq!(failures(&mut simulation), []);
    assert_eq!(simulation.processes_started(), 2);
    let warning = "warning: python:simulated:Stage: its process ended; starting it again";
    assert_eq!(simulation.warnings(), [warning]);
}

#[test]
fn a_hung_process_is_restarted_once_its_time_is_up() {
    let mut simulation = stage(Act::Hang, |call| call.process == 0);
    assert_eq!(failures(&mut simulation), []);
    assert_eq!(simulation.time().as_secs(), TIMEOUT.as_secs());
}

#[test]
fn a_pause_of_this_process_is_not_held_against_a_model() {
    let mut simulation = stage(Act::Hang, |_| true);
    simulation.run_for(SECOND);
    clock::advance(10 * TIMEOUT);
    simulation.run_for(SECOND);
    assert_eq!(simulation.processes_started(), 1);
}

#[test]
fn a_model_that_dies_whatever_its_rows_is_given_up() {
    let fault = stage(Act::Crash, |_| true).finish().unwrap_err();
    assert!(fault.cause.starts_with("it keeps dying"), "{fault:?}");
}

#[test]
fn batches_that_do_not_fit_are_halved_until_they_do() {
    for most_rows in [2, 1] {
        let mut simulation = stage(Act::RunOutOfMemory, move |call| call.keys.len() > most_rows);
        assert_eq!(failures(&mut simulation), []);
        assert_eq!(simulation.dispatcher.spec.batch_size, Some(most_rows));
    }
}

#[test]
fn a_batch_that_may_not_be_halved_fails_the_model() {
    let mut spec = spec();
    spec.halves_batch = false;
    let mut simulation = loaded(spec, |_| Act::RunOutOfMemory);
    simulation.submit(0..ROWS);
    assert_eq!(simulation.finish().unwrap_err().kind, FaultKind::OutOfMemory);
    assert_eq!(simulation.calls.len(), 1);
}

#[test]
fn a_leak_is_cured_by_new_processes_and_keeps_the_batch_size() {
    let mut simulation = stage(Act::RunOutOfMemory, |call| call.rows_done >= 8);
    assert_eq!(failures(&mut simulation), []);
    assert_eq!(simulation.processes_started(), 3);
    assert!(simulation.calls.iter().all(|call| call.keys.len() == 4));
}

#[test]
fn a_row_that_does_not_fit_by_itself_fails_and_the_batch_size_comes_back() {
    let (simulation, cause) = with_bad_row(Act::RunOutOfMemory);
    assert!(cause.starts_with("this row runs out of memory by itself"), "{cause}");
    assert!(!simulation.dispatcher.is_halved());
}

#[test]
fn a_continuous_model_loads_with_as_many_slots_as_fit() {
    let load = |most_slots| {
        let mut spec = spec();
        spec.name = "simulated".into();
        spec.batch_size = Some(16);
        let mut simulation = Simulation::new(spec, |_| Act::Finish);
        simulation.most_slots = most_slots;
        simulation.load().map(|()| simulation.dispatcher.spec.batch_size)
    };
    assert_eq!(load(5).unwrap(), Some(4));
    assert_eq!(load(0).unwrap_err().kind, FaultKind::OutOfMemory);
}

#[test]
fn an_outage_fails_no_row_whether_or_not_it_passes() {
    for act in [Act::FillDisk, Act::FailToReach(Unreachable::Server)] {
        let mut passing = stage(act, |call| call.time < 5 * SECOND);
        assert_eq!(failures(&mut passing), [], "{act:?}");

        let mut lasting = stage(act, |_| true);
        assert_eq!(lasting.finish().unwrap_err().kind, FaultKind::Outage, "{act:?}");
        assert!(lasting.results.is_empty(), "{act:?}");
        assert!((15..20).contains(&lasting.time().as_secs()), "{act:?}");
    }
}

#[test]
fn whatever_befalls_the_replicas_each_row_ends_once_and_only_bad_rows_fail() {
    const FAULTS: [Act; 5] = [
        Act::Raise,
        Act::Crash,
        Act::Hang,
        Act::RunOutOfMemory,
        Act::FailToReach(Unreachable::File),
    ];
    const ACCIDENTS: [Act; 4] = [Act::Crash, Act::Hang, Act::RunOutOfMemory, Act::FillDisk];
    for seed in 0..300 {
        let mut random = Random(seed);
        let mut spec = spec();
        spec.batch_size = Some(1 + random.below(8));
        spec.replicas = Some(1 + random.below(3));
        let rows_that_fit = 1 + random.below(10);
        // Row 0 is good, and goes first. Until some row has succeeded, bad rows look like an outage.
        let mut fates = [Act::Finish; 40];
        for _ in 0..random.below(6) {
            fates[1 + random.below(39)] = FAULTS[random.below(FAULTS.len())];
        }
        let bad_rows = Vec::from_iter((0..40).filter(|&key| fates[key as usize] != Act::Finish));
        let accident = ACCIDENTS[random.below(ACCIDENTS.len())];
        let unlucky_call = 2 + random.below(30);
        let mut calls = 0;
        let mut simulation = loaded(spec, move |call| {
            calls += 1;
            let mut acts = call.keys.iter().map(|&key| fates[key as usize]);
            match acts.find(|&act| act != Act::Finish) {
                _ if calls == unlucky_call => accident,
                Some(act) => act,
                None if call.keys.len() > rows_that_fit => Act::RunOutOfMemory,
                None => Act::Finish,
            }
        });
        simulation.submit(0..1);
        simulation.finish().unwrap();
        let cut = 1 + random.below(39) as u64;
        simulation.random = Some(random);
        simulation.submit(1..cut);
        simulation.submit(cut..40);
        simulation.finish().unwrap_or_else(|fault| panic!("seed {seed}: {fault:?}"));
        // Any reply that is still on its way must not end a row again.
        simulation.run_for(SECOND);
        let failed = failures(&mut simulation);
        assert!(failed.iter().map(|(key, _)| key).eq(&bad_rows), "seed {seed}: {failed:?}");
    }
}
