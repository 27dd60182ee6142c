//! LJSpeech's `metadata.csv`: `id|text|normalised text`, with no header, and quotes as text.

use super::header::{Header, is_audio_path, names_main_column};
use super::listing::Head;
use super::records::with_own_names;
use super::rows::RowsBuilder;
use super::text::{DAMAGE, DAMAGED_ROW};
use super::written::{Kind, Table};
use crate::manifest::Columns;

const NAMES: [&str; 4] = ["id", "path", "text", "raw_text"];
const FOLDERS: [&str; 3] = ["wavs/", "wav/", ""];
const EXTENSIONS: [&str; 3] = [".wav", ".flac", ".mp3"];
const ROWS_TRIED: usize = 4;

pub(super) struct LjSpeech {
    /// What comes before and after an id in its path.
    around: (&'static str, &'static str),
}

impl LjSpeech {
    /// `exists` says whether a relative path is a file.
    pub(super) fn of(
        start: &str,
        is_named_so: bool,
        exists: &dyn Fn(&str) -> bool,
        columns: &Columns,
    ) -> Result<Option<(Self, Head)>, String> {
        let first: Vec<&str> = lines(start, 1).take(ROWS_TRIED).map(|(_, line)| line).collect();
        let Some(top) = first.first().filter(|line| (1..=2).contains(&line.matches('|').count()))
        else {
            return Ok(None);
        };
        let ids = || first.iter().filter_map(|line| Some(line.split_once('|')?.0.trim()));
        let lists_paths = first.iter().any(|line| line.split('|').any(is_audio_path));
        let has_header = names_main_column(top.split('|'), columns) && columns.audio.is_none()
            || ids().next().is_some_and(|id| id.eq_ignore_ascii_case("id"));
        let forms = FOLDERS.into_iter().flat_map(|folder| {
            EXTENSIONS.map(|extension| (folder, if lists_paths { "" } else { extension }))
        });
        // A list of paths that need no folder before them is an ordinary table.
        if lists_paths && (has_header || !is_named_so || ids().any(exists)) {
            return Ok(None);
        }
        let found =
            { forms }.find(|(folder, end)| ids().any(|id| exists(&format!("{folder}{id}{end}"))));
        let usual =
            (is_named_so && !lists_paths && !has_header).then_some((FOLDERS[0], EXTENSIONS[0]));
        let Some(around) = found.or(usual) else { return Ok(None) };
        let header = Header::find(&NAMES, |_| false, &with_own_names(columns))?;
        let table = Table::new(&NAMES, &[Kind::Text; 4], &header, false)?;
        let below_top = start.find(top).and_then(|at| Some(at + start[at..].find('\n')? + 1));
        let data_start = if has_header { below_top.unwrap_or(start.len()) } else { 0 };
        let rows = lines(&start[data_start..], 1).count();
        Ok(Some((Self { around }, Head { header, table, data_start, rows })))
    }

    pub(super) fn read(
        &self,
        text: &str,
        first_line: u64,
        header: &Header,
        rows: &mut RowsBuilder,
    ) {
        for (number, line) in lines(text, first_line) {
            let fields: Vec<&str> = line.split('|').collect();
            let (id, raw) = (fields[0].trim(), fields.get(1).copied());
            let path = format!("{}{id}{}", self.around.0, self.around.1);
            let text = fields.get(2).copied().filter(|text| !text.trim().is_empty()).or(raw);
            let cells = [Some(id), Some(&path), text, raw];
            let mut row = header.row(number, |column| cells[column], false);
            row.error = match fields.len() {
                _ if line.contains(DAMAGE) => Some(DAMAGED_ROW.into()),
                2 | 3 => None,
                count => Some(format!("{count} fields, not an id and one or two texts")),
            };
            rows.push(row, |column| cells[column]);
        }
    }
}

fn lines(text: &str, first_line: u64) -> impl Iterator<Item = (u64, &str)> {
    let is_blank = |line: &str| line.chars().all(|it| it == '|' || it.is_whitespace());
    super::lines::filled(text, first_line).filter(move |(_, line)| !is_blank(line))
}
