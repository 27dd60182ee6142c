//! What more machines would do. It is arithmetic on one machine's costs, and nothing here was run.

use anyhow::Result;
use pipeline_record::units::counted;
use pipeline_record::{Column, Quantity, Record, Table};
use serde::Serialize;
use serde_json::json;

const WORKERS: [u32; 5] = [1, 2, 10, 100, 1000];

/// What the user says of the storage and the network. Nothing is assumed where they say nothing.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Capacities {
    /// Of each worker, in and out together.
    pub network_bytes_per_s: Option<f64>,
    /// For all workers, reading and writing together.
    pub storage_bytes_per_s: Option<f64>,
    pub storage_requests_per_s: Option<f64>,
}

/// The whole job's, as they were measured.
pub(super) struct Costs {
    pub(super) rows: f64,
    pub(super) shards: f64,
    pub(super) setup_s: f64,
    /// For one machine, without its set-up.
    pub(super) work_s: f64,
    /// What takes that time: `model`, `cores`, or else `waiting`.
    pub(super) work: &'static str,
    /// The client's, to read the input's rows.
    pub(super) parse_s: f64,
    /// Read and written.
    pub(super) bytes: f64,
    pub(super) requests: f64,
}

#[derive(Debug, Serialize)]
pub(super) struct Projection {
    /// Always true, for those who read only this part.
    is_projection: bool,
    pub(super) capacities: Capacities,
    pub(super) rows: Vec<Projected>,
    /// Of what all workers share.
    pub(super) saturates_first: &'static str,
    pub(super) saturates_at_workers: f64,
}

impl Projection {
    /// Adds its table, and says what saturates first and what was not counted.
    pub(super) fn describe(&self, record: &mut Record) -> Result<()> {
        let first = match self.saturates_first {
            "shards" => "the job runs out of shards (see --shard-rows)",
            "client" => "the client's reading of the input saturates",
            "requests" => "the storage's requests saturate",
            _ => "the storage saturates",
        };
        let Capacities { network_bytes_per_s, storage_bytes_per_s, storage_requests_per_s } =
            self.capacities;
        let mut unstated = Vec::new();
        unstated.extend(network_bytes_per_s.is_none().then_some("--network-limit"));
        let storage = storage_bytes_per_s.or(storage_requests_per_s);
        unstated.extend(storage.is_none().then_some("--storage-limit"));
        let workers = counted(self.saturates_at_workers.round() as u64, "worker");
        let mut summary = format!("With more workers, first {first}, at about {workers}.");
        if !unstated.is_empty() {
            summary += &format!(" No {} was given, so none is counted.", unstated.join(" or "));
        }
        record.notes.insert(0, summary);
        record.description.tables.push(Table {
            caption:
                "Projections, not measurements. Each worker is a machine like the one measured."
                    .into(),
            rows: Some("projection.rows".into()),
            columns: vec![
                Column::new("workers", "workers", Quantity::Count).essential(),
                Column::new("rows/s", "rows_per_s", Quantity::Number),
                Column::new("whole job", "wall_s", Quantity::Seconds).essential(),
                Column::new("limit", "limited_by", Quantity::Text),
                Column::new("cost", "cost", Quantity::Number),
            ],
        });
        record.add(&json!({"projection": self}))
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Projected {
    pub(super) workers: u32,
    pub(super) wall_s: f64,
    /// Without the set-up.
    pub(super) rows_per_s: f64,
    pub(super) cost: Option<f64>,
    pub(super) limited_by: &'static str,
}

fn slowest(times: impl IntoIterator<Item = (&'static str, f64)>) -> (&'static str, f64) {
    times.into_iter().fold(("", 0.0), |most, next| if next.1 > most.1 { next } else { most })
}

pub(super) fn project(costs: &Costs, capacities: Capacities, price: Option<f64>) -> Projection {
    let time = |amount: f64, rate: Option<f64>| rate.map_or(0.0, |rate| amount / rate);
    let network_s = time(costs.bytes, capacities.network_bytes_per_s);
    let (own, alone_s) = slowest([(costs.work, costs.work_s), ("network", network_s)]);
    // However many workers there are, the job takes at least these times.
    let (shared, floor_s) = slowest([
        ("shards", alone_s / costs.shards),
        ("client", costs.parse_s),
        ("storage", time(costs.bytes, capacities.storage_bytes_per_s)),
        ("requests", time(costs.requests, capacities.storage_requests_per_s)),
    ]);
    let row = |workers: u32| {
        // A shard is one worker's, so the one with the most shards ends last.
        let turns = (costs.shards / f64::from(workers)).ceil();
        let own = if f64::from(workers) > costs.shards { "shards" } else { own };
        let (limited_by, steady_s) =
            slowest([(own, alone_s / costs.shards * turns), (shared, floor_s)]);
        let wall_s = costs.setup_s + steady_s;
        let cost = price.map(|price| price * f64::from(workers) * wall_s / 3600.0);
        Projected { workers, wall_s, rows_per_s: costs.rows / steady_s, cost, limited_by }
    };
    Projection {
        is_projection: true,
        capacities,
        rows: WORKERS.map(row).into(),
        saturates_first: shared,
        saturates_at_workers: (alone_s / floor_s).max(1.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: Costs = Costs {
        rows: 1e6,
        shards: 500.0,
        setup_s: 10.0,
        work_s: 1e4,
        work: "cores",
        parse_s: 1.0,
        bytes: 1e12,
        requests: 1e6,
    };

    fn outline(capacities: Capacities) -> Vec<(f64, &'static str)> {
        let rows = project(&COSTS, capacities, None).rows;
        rows.iter().map(|it| (it.wall_s.round(), it.limited_by)).collect()
    }

    #[test]
    fn each_limit_is_named_once_it_binds() {
        let free = outline(Capacities::default());
        assert_eq!(free[2..], [(1010.0, "cores"), (110.0, "cores"), (30.0, "shards")]);
        let storage = Capacities { storage_bytes_per_s: Some(5e9), ..Capacities::default() };
        assert_eq!(outline(storage)[2..4], [(1010.0, "cores"), (210.0, "storage")]);
        let projection = project(&COSTS, storage, Some(3.6));
        assert_eq!(
            (projection.saturates_first, projection.saturates_at_workers),
            ("storage", 50.0)
        );
        assert!((projection.rows[2].cost.unwrap() - 10.1).abs() < 1e-9);
        let network = Capacities { network_bytes_per_s: Some(5e7), ..storage };
        assert_eq!(outline(network)[2], (2010.0, "network"));
        let requests = Capacities { storage_requests_per_s: Some(1000.0), ..storage };
        assert_eq!(outline(requests)[3], (1010.0, "requests"));
    }

    #[test]
    fn more_workers_are_never_slower_nor_better_than_linear() {
        for seed in 1..300u32 {
            let costs = Costs { shards: f64::from(seed * seed), parse_s: f64::from(seed), ..COSTS };
            let rows = project(&costs, Capacities::default(), None).rows;
            assert!(rows.windows(2).all(|it| it[1].wall_s <= it[0].wall_s + 1e-9));
            assert!(rows.iter().all(|it| it.rows_per_s <= 100.001 * f64::from(it.workers)));
        }
    }
}
