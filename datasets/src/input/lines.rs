//! A list of prompts, one on each line. Only blank lines are passed over.

use super::header::Header;
use super::listing::Head;
use super::rows::RowsBuilder;
use super::text::DAMAGED_ROW;
use super::written::{Kind, Table};
use crate::manifest::Columns;
use crate::text::{self, DAMAGE};

const NAMES: [&str; 1] = ["text"];

pub(super) fn head(start: &str, columns: &Columns) -> Result<Head, String> {
    let header = Header::find(&NAMES, |_| false, columns)?;
    let table = Table::new(&NAMES, &[Kind::Text], &header, false)?;
    Ok(Head { header, table, data_start: 0, rows: text::lines(start, 1).count() })
}

pub(super) fn read(text: &str, first_line: u64, header: &Header, rows: &mut RowsBuilder) {
    for (line, prompt) in text::lines(text, first_line) {
        let mut row = header.row(line, |_| Some(prompt), false);
        row.error = prompt.contains(DAMAGE).then(|| DAMAGED_ROW.into());
        rows.push(row, |_| None);
    }
}
