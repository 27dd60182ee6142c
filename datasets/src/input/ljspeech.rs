//! LJSpeech's `metadata.csv`: `id|text|normalised text`, with no header, and quotes as text.

use std::borrow::Cow;

use super::header::{Header, is_audio_path, names_main_column};
use super::listing::Head;
use super::records::with_own_names;
use super::rows::RowsBuilder;
use super::text::DAMAGED_ROW;
use super::written::{Kind, Table};
use crate::manifest::Columns;
use crate::text::DAMAGE;

const NAMES: [&str; 4] = ["id", "path", "text", "raw_text"];
const FOLDERS: [&str; 3] = ["wavs/", "wav/", ""];
const EXTENSIONS: [&str; 3] = [".wav", ".flac", ".mp3"];
const ROWS_TRIED: usize = 4;
const MAX_TITLE_LINES: usize = 8;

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
        let is_title = |line: &&str| fields(line).len() == 1;
        let all = || lines(start, 1).map(|(_, line)| line);
        let titles = all().take(MAX_TITLE_LINES).take_while(is_title).count();
        let first: Vec<&str> = all().skip(titles).take(ROWS_TRIED).collect();
        let Some(top) = first.first().filter(|line| (2..=3).contains(&fields(line).len())) else {
            return Ok(None);
        };
        let ids = || {
            first.iter().filter_map(|line| Some(line.split_once('|')?.0.trim().trim_matches('"')))
        };
        let lists_paths = first.iter().any(|line| line.split('|').any(is_audio_path));
        let forms = FOLDERS.into_iter().flat_map(|folder| {
            EXTENSIONS.map(|extension| (folder, if lists_paths { "" } else { extension }))
        });
        let names_file =
            |id: &str| forms.clone().any(|(folder, end)| exists(&format!("{folder}{id}{end}")));
        let has_header = (names_main_column(top.split('|'), columns) && columns.audio.is_none()
            || ids().next().is_some_and(|id| id.eq_ignore_ascii_case("id")))
            && !top.split('|').any(is_audio_path)
            && !ids().next().is_some_and(names_file);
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
        let top_start = top.as_ptr().addr() - start.as_ptr().addr();
        let below_top =
            start[top_start..].find('\n').map_or(start.len(), |end| top_start + end + 1);
        // A row with no text is no title.
        let is_row = |line: &str| exists(&format!("{}{}{}", around.0, fields(line)[0], around.1));
        let data_start = match () {
            _ if has_header => below_top,
            _ if titles == 0 || all().take(titles).any(is_row) => 0,
            _ => top_start,
        };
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
            let fields = fields(line);
            let fields: Vec<&str> = fields.iter().map(|field| &**field).collect();
            let (id, raw) = (fields[0].trim(), fields.get(1).copied());
            let path = format!("{}{id}{}", self.around.0, self.around.1);
            let text = fields.get(2).copied().filter(|text| !text.trim().is_empty()).or(raw);
            let cells = [Some(id), Some(&path), text, raw];
            let mut row = header.row(number, |column| cells[column], false);
            row.error = match fields.len() {
                _ if line.contains(DAMAGE) => Some(DAMAGED_ROW.into()),
                _ if line.contains('|') && fields.len() <= 3 => None,
                count => Some(format!("{count} fields, not an id and one or two texts")),
            };
            rows.push(row, |column| cells[column]);
        }
    }
}

/// Without any that are empty at the end. Quotes are text, unless a CSV writer has plainly added them.
fn fields(line: &str) -> Vec<Cow<'_, str>> {
    let unquoted = |field| {
        let inner = str::strip_prefix(field, '"').and_then(|rest| rest.strip_suffix('"'));
        let is_added = |inner: &&str| {
            (line.starts_with('"') || inner.contains('"'))
                && inner.split("\"\"").all(|it| !it.contains('"'))
        };
        inner.filter(is_added).map_or(field.into(), |inner| inner.replace("\"\"", "\"").into())
    };
    line.trim_end_matches('|').split('|').map(unquoted).collect()
}

fn lines(text: &str, first_line: u64) -> impl Iterator<Item = (u64, &str)> {
    let is_blank = |line: &str| line.chars().all(|it| it == '|' || it.is_whitespace());
    crate::text::lines(text, first_line).filter(move |(_, line)| !is_blank(line))
}
