//! What a record comes to, in a sentence, and what else its reader should know.

use crate::plots::{self, is_floor, is_ours, rated};
use crate::quantity::{Quantity, measured};
use crate::records::{Kind, Record};
use crate::units::{bytes, count, counted};

pub(super) fn of(record: &Record) -> (String, Vec<String>) {
    if record.kind == Kind::Job {
        return of_job(record);
    }
    let advice = record.json["recommendation"].as_str().map(String::from);
    let finding = advice.or_else(|| match record.kind {
        Kind::Peers => beside_peers(record),
        _ => fastest(record),
    });
    let remarks = [
        plots::break_even(record).filter(|_| record.kind == Kind::Lazy),
        (record.kind == Kind::Concurrency && finding.as_ref().is_some_and(|it| it.contains('*')))
            .then(|| "* From too few requests: it is about the slowest one's latency.".into()),
        measured(&record.json, "/prediction/wall_s").map(|wall_s| {
            format!("The whole job is predicted to take {}.", Quantity::Seconds.show(wall_s))
        }),
        measured(&record.json, "/first_audio/median_s").map(|wait| {
            format!(
                "When streaming, the first audio came in {} at the median.",
                Quantity::Seconds.show(wait)
            )
        }),
        record.rows.iter().filter_map(|row| measured(&row.json, "/errors")).reduce(f64::max).map(
            |most| {
                format!(
                    "Up to {} failed in a pass. They count in no rate.",
                    counted(most as u64, "row")
                )
            },
        ),
    ];
    let finding = finding.unwrap_or("No placement gave a figure.".into());
    (finding.replace('\n', " "), remarks.into_iter().flatten().collect())
}

fn fastest(record: &Record) -> Option<String> {
    let rates = || {
        rated(record).map(|(row, rate)| match measured(&row.json, "/samples_per_s_with_fill") {
            Some(with_fill) => (row, with_fill, " with its fill"),
            None => (row, rate, ""),
        })
    };
    let best = rates().filter(|it| !is_floor(it.0)).max_by(|a, b| a.1.total_cmp(&b.1));
    let (row, rate, fill) = best.or_else(|| rates().next())?;
    let rate = format!("{} {}{fill}", Quantity::Rate.show(rate), record.kind.unit());
    let latency = measured(&row.json, "/report/results/request_latency_median_seconds");
    let latency =
        latency.map(|it| format!(", with a median latency of {}", Quantity::Seconds.show(it)));
    let start = if rates().count() > 1 { "The fastest is" } else { "The run was" };
    Some(format!("{start} {}: {rate}{}.", row.name, latency.unwrap_or_default()))
}

fn beside_peers(record: &Record) -> Option<String> {
    let groups = plots::peer_groups(record);
    let multiples = groups.iter().filter_map(|(format, rows)| {
        let best = |ours| rows.iter().find(|(row, _)| is_ours(row) == ours).map(|it| it.1);
        Some(format!("{:.1}× on {format}", best(true)? / best(false)?))
    });
    let multiples = multiples.reduce(|all, next| format!("{all}, {next}"))?;
    Some(format!("Against the fastest other loader, pipeline's rate is {multiples}."))
}

fn of_job(record: &Record) -> (String, Vec<String>) {
    let of = |key| record.json[key].as_u64().unwrap_or(0);
    let (errors, show) = (of("errors"), |seconds| Quantity::Seconds.show(seconds));
    let failed = match plots::causes(record).first() {
        None => "None failed.".into(),
        Some((cause, rows)) if *rows == errors => format!("{} failed: {cause}.", count(errors)),
        Some((cause, rows)) => format!("{} failed, {} with: {cause}.", count(errors), count(*rows)),
    };
    let finding = format!(
        "The job wrote {} of {}. {failed}",
        count(of("rows").saturating_sub(errors)),
        counted(of("input_rows"), "row"),
    );
    let audio = measured(&record.json, "/audio_s").map(|it| format!("{} of audio in ", show(it)));
    let run = measured(&record.json, "/run/rows").zip(measured(&record.json, "/run/wall_s"));
    let remarks = [
        run.map(|(rows, wall_s)| {
            let (rate, time) = (Quantity::Rate.show(rows / wall_s), show(wall_s));
            format!(
                "Its last run took {time} for {}, at {rate} rows/s.",
                counted(rows as u64, "row")
            )
        }),
        Some(format!(
            "The output has {}{}, {}.",
            audio.unwrap_or_default(),
            counted(of("shards"), "shard"),
            bytes(of("bytes"))
        )),
        (of("filtered") > 0)
            .then(|| format!("--where dropped {}.", counted(of("filtered"), "row"))),
        (of("warnings") > 0).then(|| format!("{} had a warning.", counted(of("warnings"), "row"))),
    ];
    (finding, remarks.into_iter().flatten().collect())
}
