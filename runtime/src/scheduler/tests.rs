//! The scheduler, on simulated workers.

use futures::future::{join_all, pending};
use tokio::task::yield_now;

use super::*;

const DEMAND: Demand = Demand::of(10);

/// Workers of two slots each, which do what a test says.
struct Simulation {
    scheduler: Arc<Scheduler<()>>,
    sites: Vec<Site>,
    policy: Policy,
    repeats: Repeats,
    notices: Arc<Mutex<Vec<String>>>,
    /// The workers of every attempt so far.
    attempts: Mutex<Vec<Vec<usize>>>,
    /// The most tasks that each worker had at once.
    peaks: Mutex<Vec<usize>>,
}

#[derive(Clone, Copy)]
enum Behaviour {
    Works,
    Hangs,
    Fails(FailureKind),
}

impl Simulation {
    fn new(workers: usize) -> Self {
        let worker = |number| Worker::up(Some(format!("w{number}")), Arc::new(()), 1);
        let notices = Arc::new(Mutex::new(Vec::new()));
        let heard = Arc::clone(&notices);
        let hear = Arc::new(move |notice| heard.lock().push(notice));
        let outage_wait = Duration::from_millis(250);
        Self {
            scheduler: Scheduler::new((0..workers).map(worker).collect(), outage_wait, hear),
            sites: vec![Site::of(0..workers)],
            policy: Policy::Balanced,
            repeats: Repeats::WhenLate,
            notices,
            attempts: Mutex::default(),
            peaks: Mutex::new(vec![0; workers]),
        }
    }

    /// Returns the workers that did the task.
    async fn run(
        &self,
        behaviour: impl Fn(usize) -> Behaviour,
    ) -> Result<Vec<usize>, GaveUp<usize>> {
        let Self { sites, policy, repeats, .. } = self;
        let task = Task { sites, rows: 10, demand: DEMAND, policy: *policy, repeats: *repeats };
        let behaviour = &behaviour;
        let work = |attempt: Arc<Attempt<()>>| async move {
            self.attempts.lock().push(attempt.workers().collect());
            for worker in attempt.workers() {
                let busy = self.scheduler.read(|all| all[worker].busy);
                let peak = &mut self.peaks.lock()[worker];
                *peak = busy.max(*peak);
            }
            yield_now().await;
            for worker in attempt.workers() {
                match behaviour(worker) {
                    Behaviour::Works => {}
                    Behaviour::Hangs => pending().await,
                    Behaviour::Fails(kind) => {
                        return Err(Failure { worker, kind, cause: "broke".into(), error: worker });
                    }
                }
            }
            Ok(attempt.workers().collect())
        };
        self.scheduler.run(task, work).await
    }

    async fn run_many(
        &self,
        tasks: usize,
        behaviour: impl Fn(usize) -> Behaviour,
    ) -> Vec<Vec<usize>> {
        let results = join_all((0..tasks).map(|_| self.run(&behaviour))).await;
        assert!(self.scheduler.read(|all| all.iter().all(|worker| worker.busy == 0)));
        results.into_iter().map(Result::unwrap).collect()
    }
}

fn all_work(_: usize) -> Behaviour {
    Behaviour::Works
}

fn only(odd_one: usize, behaviour: Behaviour) -> impl Fn(usize) -> Behaviour {
    move |worker| if worker == odd_one { behaviour } else { Behaviour::Works }
}

#[tokio::test]
async fn every_slot_is_used_and_none_twice() {
    let simulation = Simulation::new(3);
    simulation.run_many(30, all_work).await;
    assert_eq!(*simulation.peaks.lock(), [2, 2, 2]);
    assert_eq!(simulation.attempts.lock().len(), 30);
}

#[tokio::test]
async fn a_worker_gets_as_many_tasks_as_fill_its_models() {
    let simulation = Simulation::new(1);
    simulation.scheduler.update(|all| all[0].rows_wanted = 20);
    simulation.run_many(30, all_work).await;
    assert_eq!(*simulation.peaks.lock(), [6]);
    assert_eq!(simulation.scheduler.capacity(&simulation.sites, DEMAND), 6);
}

#[tokio::test]
async fn a_lost_worker_is_named_once_and_others_do_its_tasks() {
    let simulation = Simulation::new(2);
    let done = simulation.run_many(10, only(0, Behaviour::Fails(FailureKind::Lost))).await;
    assert_eq!(done, [[1]; 10]);
    assert_eq!(*simulation.notices.lock(), ["worker w0: broke; going on without it"]);
    simulation.scheduler.update(|all| all[0].join(Arc::new(()), 1));
    assert!(simulation.run_many(10, all_work).await.contains(&vec![0]));
}

#[tokio::test]
async fn a_worker_that_keeps_failing_is_dismissed_for_good() {
    let simulation = Simulation::new(2);
    simulation.run_many(40, only(1, Behaviour::Fails(FailureKind::Other))).await;
    assert!(simulation.scheduler.read(|all| !all[1].is_up() && !all[1].may_return()));
}

#[tokio::test]
async fn a_task_that_fails_everywhere_is_given_up() {
    let simulation = Simulation::new(3);
    let result = simulation.run(|_| Behaviour::Fails(FailureKind::Other)).await;
    assert!(matches!(result, Err(GaveUp::Workers(cause)) if cause.ends_with(": broke")));
    assert_eq!(simulation.attempts.lock()[..3], [[0], [1], [2]]);
    assert_eq!(simulation.attempts.lock().len(), 5);
}

#[tokio::test]
async fn a_hung_task_is_copied_to_an_idle_worker() {
    let simulation = Simulation::new(2);
    simulation.scheduler.update(|all| all[1].seconds_per_row = Some(1e-3));
    assert_eq!(simulation.run_many(1, only(0, Behaviour::Hangs)).await, [[1]]);
    assert_eq!(*simulation.attempts.lock(), [[0], [1]]);
}

#[tokio::test]
async fn an_outage_is_waited_out_but_not_for_ever() {
    let simulation = Simulation::new(1);
    let passes = |_| match simulation.attempts.lock().len() {
        1 => Behaviour::Fails(FailureKind::Outage),
        _ => Behaviour::Works,
    };
    assert_eq!(simulation.run(passes).await, Ok(vec![0]));
    let lasting = simulation.run(|_| Behaviour::Fails(FailureKind::Outage)).await;
    assert!(matches!(lasting, Err(GaveUp::Outage(_))), "{lasting:?}");
}

#[tokio::test]
async fn a_conflict_stops_all_work() {
    let simulation = Simulation::new(2);
    let stopped = Err(GaveUp::Workers("worker w0: broke".into()));
    assert_eq!(simulation.run(only(0, Behaviour::Fails(FailureKind::Conflict))).await, stopped);
    assert_eq!(simulation.run(all_work).await, stopped);
}

#[tokio::test]
async fn a_pinned_task_waits_for_no_slot_and_moves_only_from_a_lost_worker() {
    let simulation = Simulation { policy: Policy::Pinned(1), ..Simulation::new(2) };
    assert_eq!(simulation.run_many(9, all_work).await, [[1]; 9]);
    assert_eq!(*simulation.peaks.lock(), [0, 9]);
    let fails = |kind| only(1, Behaviour::Fails(kind));
    assert_eq!(simulation.run(fails(FailureKind::Other)).await, Err(GaveUp::Failed(1)));
    assert_eq!(simulation.run(fails(FailureKind::Lost)).await, Ok(vec![0]));
}

#[tokio::test]
async fn a_task_that_may_not_be_repeated_has_one_attempt() {
    let simulation = Simulation { repeats: Repeats::Never, ..Simulation::new(2) };
    let result = simulation.run(only(0, Behaviour::Fails(FailureKind::Lost))).await;
    assert_eq!(result, Err(GaveUp::Failed(0)));
    assert_eq!(simulation.run(all_work).await, Ok(vec![1]));
}

#[tokio::test]
async fn one_model_worker_keeps_all_that_decode_for_it_busy() {
    let sites = vec![Site::of(1..5), Site::of([0])];
    let simulation = Simulation { sites, ..Simulation::new(5) };
    simulation.run_many(40, all_work).await;
    assert_eq!(*simulation.peaks.lock(), [8, 2, 2, 2, 2]);
}

#[tokio::test]
async fn only_the_worker_to_blame_is_replaced_and_a_standby_takes_over_last() {
    let decoders = Site { workers: vec![1, 2], standby: vec![0] };
    let simulation = Simulation { sites: vec![decoders, Site::of([0])], ..Simulation::new(3) };
    let lost = Behaviour::Fails(FailureKind::Lost);
    assert_eq!(simulation.run(only(1, lost)).await, Ok(vec![2, 0]));
    assert_eq!(simulation.run(only(2, lost)).await, Ok(vec![0, 0]));
}

#[tokio::test]
async fn a_hung_decoder_is_overtaken_though_there_is_one_model_worker() {
    let simulation =
        Simulation { sites: vec![Site::of([1, 2]), Site::of([0])], ..Simulation::new(3) };
    simulation.scheduler.update(|all| all[2].seconds_per_row = Some(1e-3));
    assert_eq!(simulation.run(only(1, Behaviour::Hangs)).await, Ok(vec![2, 0]));
}

#[tokio::test]
async fn a_long_task_outlives_any_number_of_losses_if_it_gets_on_between_them() {
    let Simulation { scheduler, sites, .. } = Simulation::new(2);
    let task = Task {
        sites: &sites,
        rows: 99,
        demand: DEMAND,
        policy: Policy::Pinned(0),
        repeats: Repeats::AfterFailure,
    };
    let losses = AtomicUsize::new(0);
    let work = async |attempt: Arc<Attempt<()>>| {
        let worker = attempt.slots[0].worker;
        attempt.progress.reach(1);
        scheduler.update(|all| all[1 - worker].join(Arc::new(()), 1));
        match losses.fetch_add(1, Ordering::Relaxed) {
            20 => Ok(()),
            _ => Err(Failure { worker, kind: FailureKind::Lost, cause: String::new(), error: () }),
        }
    };
    assert_eq!(scheduler.run(task, &work).await, Ok(()));
    assert!(scheduler.read(|all| all.iter().all(Worker::may_return)));
}

#[tokio::test]
async fn a_standby_that_cannot_do_the_work_leaves_time_for_the_worker_to_return() {
    let runner = Site { workers: vec![0], standby: vec![1] };
    let simulation = Simulation { sites: vec![Site::of([1]), runner], ..Simulation::new(2) };
    simulation.scheduler.update(|all| all[0].lose("it died"));
    let refuses_the_model = |_| match simulation.attempts.lock().last().unwrap()[..] {
        [1, 1] => Behaviour::Fails(FailureKind::Other),
        _ => Behaviour::Works,
    };
    let returns = async {
        tokio::time::sleep(TICK).await;
        simulation.scheduler.update(|all| all[0].join(Arc::new(()), 1));
    };
    let (done, ()) = tokio::join!(simulation.run(refuses_the_model), returns);
    assert_eq!(done, Ok(vec![1, 0]));
}
