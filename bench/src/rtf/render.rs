//! A record as text.

use super::record::{FirstAudio, Outcome, Record};
use crate::inference::record::ModelRecord;
use crate::inference::text;
use crate::record::Status;
use crate::units::{bytes, count, counted, number, seconds};

const HEADINGS: [&str; 16] = [
    "mode",
    "RTF",
    "median",
    "× real time",
    "speed-up",
    "seconds",
    "frames",
    "ms/frame",
    "GB/s",
    "of card",
    "codec",
    "prepare",
    "load",
    "GPU",
    "driver",
    "same",
];
const WALL_TIME: &str =
    "The model gives no generate_s, so these times are whole requests', codec included.";

pub(super) fn recommendation(best: &Outcome) -> Option<String> {
    let (rtf, times) = (best.rates.rtf?, number(best.rates.times_real_time?));
    Some(format!("The fastest is {}: RTF {rtf:.4}, or {times}× real time.", best.mode))
}

fn first_audio(first: &FirstAudio) -> Option<String> {
    let (best, median) = (seconds(first.best_s?), seconds(first.median_s?));
    Some(format!(
        "Streaming in {}, the first audio came in {best} at best, and {median} at the median.",
        first.mode
    ))
}

fn cells(Outcome { mode, verdict, rates, facts, .. }: &Outcome) -> Vec<String> {
    let cells = [
        Some(mode.clone()),
        text::rate(verdict.status, None, None).or(rates.rtf.map(|it| format!("{it:.4}"))),
        rates.median_rtf.map(|it| format!("{it:.4}")),
        rates.times_real_time.map(number),
        rates.speed_up.map(|it| format!("{it:.2}×")),
        rates.seconds.map(|it| format!("{it:.3}")),
        rates.frames.map(count),
        rates.frame_s.map(|it| format!("{:.2}", it * 1e3)),
        rates.bytes_per_s.map(|it| number(it / 1e9)),
        rates.bandwidth_share.map(|it| format!("{:.0}%", 100.0 * it)),
        rates.codec_s.map(seconds),
        facts.prepare_s.map(seconds),
        facts.load_s.map(seconds),
        facts.memory.peak_gpu_memory_bytes.map(bytes),
        facts.memory.gpu_driver_memory_bytes.map(bytes),
        facts.agreement.as_ref().map(ToString::to_string),
    ];
    cells.map(Option::unwrap_or_default).into()
}

impl ModelRecord for Record {
    fn succeeded(&self) -> bool {
        let verdicts = self.results.iter().map(|it| &it.verdict);
        let all = verdicts.chain(self.first_audio.iter().map(|it| &it.verdict));
        Status::all_went_well(all.map(|verdict| verdict.status))
    }

    fn problems(&self) -> String {
        let modes = self.results.iter().map(|it| (it.mode.clone(), &it.verdict));
        let all =
            modes.chain(self.first_audio.iter().map(|it| ("first audio".into(), &it.verdict)));
        text::problems(all.map(|(name, it)| (name, it, &[][..])))
    }

    fn render(&self) -> String {
        let Record { head, gpus, workload, results, .. } = self;
        let width = results.iter().find_map(|it| it.facts.prompt_tokens);
        let title = format!(
            "{}\n{}{}, the best of {} after {}, {}",
            text::title(&workload.model, &head.machine, gpus.values().flatten()),
            counted(workload.text.chars().count() as u64, "character"),
            width.map_or(String::new(), |it| format!(" in a prompt of {}", counted(it, "token"))),
            counted(workload.runs as u64, "run"),
            counted(workload.warm_ups as u64, "warm-up"),
            text::place(results[0].device, results.iter().find_map(|it| it.facts.dtype)),
        );
        let has_wall_times = results.iter().any(|it| it.rates.clock == Some("wall_s"));
        let findings = self.recommendation.clone().into_iter();
        text::paragraphs([
            title,
            text::table(&HEADINGS, 1, results.iter().map(cells)),
            if has_wall_times { WALL_TIME.into() } else { String::new() },
            self.problems(),
            findings
                .chain(self.first_audio.iter().filter_map(first_audio))
                .collect::<Vec<_>>()
                .join("\n"),
        ])
    }
}
