//! A record's figures, in columns that all kinds of record share.

use serde_json::Value;

use crate::quantity::Quantity::{self, Bytes, Count, Rate, Seconds, Share};
use crate::records::{Kind, Record, Row};

pub(crate) struct Column {
    /// In a CSV file.
    pub(crate) key: &'static str,
    pub(crate) heading: &'static str,
    pub(crate) quantity: Quantity,
    /// Where the kinds of record keep it, if not under its key.
    pointers: &'static [&'static str],
}

const fn column(
    key: &'static str,
    heading: &'static str,
    quantity: Quantity,
    pointers: &'static [&'static str],
) -> Column {
    Column { key, heading, quantity, pointers }
}

/// Scripts read these, so new ones go at the end.
pub(crate) const COLUMNS: [Column; 14] = [
    column("spread", "spread ±", Share, &[]),
    column("samples_per_s_with_fill", "with fill", Rate, &[]),
    column("fill_s", "fill", Seconds, &[]),
    column("first_batch_s", "first batch", Seconds, &["/run/first_batch_s"]),
    column("rtf", "RTF", Rate, &[]),
    column(
        "latency_p50_s",
        "p50",
        Seconds,
        &["/latency_s/p50", "/report/results/request_latency_median_seconds"],
    ),
    column(
        "latency_p99_s",
        "p99",
        Seconds,
        &["/latency_s/p99", "/report/results/request_latency_p99_seconds"],
    ),
    column("first_audio_mean_s", "first audio", Seconds, &["/first_audio_s/mean"]),
    column("dry_streams", "ran dry", Count, &[]),
    column("peak_memory_bytes", "memory", Bytes, &[]),
    column("peak_gpu_memory_bytes", "GPU memory", Bytes, &[]),
    column("wall_s", "time", Seconds, &["/run/wall_s", "/report/results/total_duration_seconds"]),
    column("rows", "rows", Count, &[]),
    column("errors", "errors", Count, &[]),
];

pub(crate) struct Line {
    pub(crate) name: String,
    pub(crate) status: &'static str,
    pub(crate) message: String,
    pub(crate) rate: Option<f64>,
    /// One for each of [`COLUMNS`].
    pub(crate) figures: Vec<Option<f64>>,
}

pub(crate) struct Table {
    pub(crate) unit: &'static str,
    pub(crate) lines: Vec<Line>,
}

fn figures(json: &Value) -> Vec<Option<f64>> {
    let figure = |column: &Column| {
        let elsewhere = column.pointers.iter().filter_map(|pointer| json.pointer(pointer));
        elsewhere.chain([&json[column.key]]).find_map(Value::as_f64)
    };
    COLUMNS.iter().map(figure).collect()
}

impl Table {
    pub(super) fn of(record: &Record) -> Self {
        let line = |row: &Row| Line {
            name: row.name.clone(),
            status: row.status.name(),
            message: row.message.clone().unwrap_or_default(),
            rate: row.rate,
            figures: figures(if row.rate.is_some() { &row.json } else { &Value::Null }),
        };
        let mut lines: Vec<Line> = record.rows.iter().map(line).collect();
        if record.kind == Kind::Job {
            let run = |key| record.json["run"][key].as_f64();
            let rate = run("rows").zip(run("wall_s")).map(|(rows, wall_s)| rows / wall_s);
            lines.push(Line {
                name: record.json["input"].as_str().unwrap_or_default().into(),
                status: "ok",
                message: String::new(),
                rate: rate.filter(|rate| rate.is_finite()),
                figures: figures(&record.json),
            });
        }
        Self { unit: record.kind.unit(), lines }
    }

    /// The headings and the rows, without the columns that are empty.
    pub(crate) fn cells(&self) -> (Vec<String>, Vec<Vec<String>>) {
        let is_used = |&index: &usize| self.lines.iter().any(|line| line.figures[index].is_some());
        let used: Vec<usize> = (0..COLUMNS.len()).filter(is_used).collect();
        let row = |line: &Line| {
            let rate = line.rate.map_or(line.status.into(), |rate| Rate.show(rate));
            let show = |&at: &usize| line.figures[at].map(|it| COLUMNS[at].quantity.show(it));
            let figures = used.iter().map(|at| show(at).unwrap_or_default());
            [line.name.clone(), rate].into_iter().chain(figures).collect()
        };
        let headings =
            ["name", self.unit].into_iter().chain(used.iter().map(|&at| COLUMNS[at].heading));
        (headings.map(String::from).collect(), self.lines.iter().map(row).collect())
    }
}
