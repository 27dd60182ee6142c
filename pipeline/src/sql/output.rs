//! A query's rows as text, printed as they come.

use std::io::{self, Write};

use anyhow::Result;
use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use clap::ValueEnum;
use comfy_table::{CellAlignment, ColumnConstraint, Table, presets};
use pipeline_operators::formulas::Guard;
use pipeline_record::units::printable;
use serde::Deserialize;

/// A table's columns fit its rows, so a long result is printed as several.
const TABLE_ROWS: usize = 10_000;
/// A table shows only the shape of a longer list.
const SHOWN_ITEMS: usize = 16;

#[derive(Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    Table,
    Csv,
    Json,
    Jsonl,
}

pub(super) struct Printer<W> {
    format: Format,
    schema: SchemaRef,
    out: W,
    rows: usize,
    /// Those of the table being gathered.
    waiting: Vec<Vec<String>>,
    formulas: Guard,
}

impl<W: Write> Printer<W> {
    pub(super) fn new(format: Format, schema: SchemaRef, out: W) -> Self {
        // A join can give two columns one name, and a JSON reader would keep only one.
        let mut fields: Vec<Field> = Vec::new();
        for field in schema.fields() {
            let mut name = field.name().clone();
            while fields.iter().any(|earlier| *earlier.name() == name) {
                name += &format!("_{}", fields.len() + 1);
            }
            fields.push(Field::new(name, field.data_type().clone(), true));
        }
        Self {
            format,
            schema: Schema::new(fields).into(),
            out,
            rows: 0,
            waiting: Vec::new(),
            formulas: Guard::default(),
        }
    }

    pub(super) fn print(&mut self, rows: &RecordBatch) -> Result<()> {
        if rows.num_columns() == 0 {
            return Ok(());
        }
        if matches!(self.format, Format::Json | Format::Jsonl) {
            return self.print_json(rows);
        }
        let options =
            FormatOptions::new().with_null(if self.format == Format::Table { "NULL" } else { "" });
        let formatters =
            rows.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let formatters = formatters.collect::<Result<Vec<_>, _>>()?;
        for row in 0..rows.num_rows() {
            let cells = rows.columns().iter().zip(&formatters).map(|(column, formatter)| {
                let shape = shape(column, row).filter(|_| self.format == Format::Table);
                shape.unwrap_or_else(|| formatter.value(row).to_string())
            });
            self.waiting.push(cells.collect());
            if self.format == Format::Csv || self.waiting.len() == TABLE_ROWS {
                self.print_waiting()?;
            }
        }
        Ok(self.out.flush()?)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        match self.format {
            Format::Json if self.rows == 0 => {
                writeln!(self.out, "{{\"schema\":1,\"results\":[]}}")?
            }
            Format::Json => writeln!(self.out, "]}}")?,
            Format::Table | Format::Csv if self.rows == 0 || !self.waiting.is_empty() => {
                self.print_waiting()?
            }
            _ => {}
        }
        if let Some(warning) = self.formulas.warning() {
            crate::say(&format!("warning: {warning}"));
        }
        Ok(self.out.flush()?)
    }

    fn print_json(&mut self, rows: &RecordBatch) -> Result<()> {
        let mut writer =
            WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        writer.write(&RecordBatch::try_new(self.schema.clone(), rows.columns().into())?)?;
        for line in writer.into_inner().split_inclusive(|&byte| byte == b'\n') {
            let (before, line) = match (self.format, self.rows) {
                (Format::Jsonl, _) => ("", line),
                (_, 0) => ("{\"schema\":1,\"results\":[", line.trim_ascii_end()),
                _ => (",", line.trim_ascii_end()),
            };
            self.out.write_all(before.as_bytes())?;
            self.out.write_all(line)?;
            self.rows += 1;
        }
        Ok(self.out.flush()?)
    }

    fn print_waiting(&mut self) -> io::Result<()> {
        let (rows, is_first) = (std::mem::take(&mut self.waiting), self.rows == 0);
        self.rows += rows.len();
        let names: Vec<String> =
            self.schema.fields().iter().map(|field| field.name().clone()).collect();
        if names.is_empty() {
            return Ok(());
        }
        if self.format == Format::Csv {
            return is_first
                .then_some(names)
                .into_iter()
                .chain(rows)
                .try_for_each(|cells| self.print_csv(cells));
        }
        // A plan's lines are as long as they need be, and padding them all would bury it.
        if names == ["plan_type", "plan"] {
            return rows.iter().try_for_each(|cells| {
                writeln!(self.out, "{}:\n{}\n", cells[0], lines(cells[1].trim_end()))
            });
        }
        let mut table = Table::new();
        table
            .load_preset(presets::ASCII_MARKDOWN)
            .set_header(names.iter().map(|name| printable(name)));
        table.add_rows(rows.iter().map(|cells| cells.iter().map(|cell| printable(cell))));
        for (column, field) in table.column_iter_mut().zip(self.schema.fields()) {
            if field.data_type().is_numeric() {
                column.set_cell_alignment(CellAlignment::Right);
                column.set_constraint(ColumnConstraint::ContentWidth);
            }
        }
        crate::fit::table(&mut table);
        writeln!(self.out, "{table}")
    }

    fn print_csv(&mut self, cells: Vec<String>) -> io::Result<()> {
        let mut line = csv::WriterBuilder::new().buffer_capacity(256).from_writer(Vec::new());
        line.write_record(cells.iter().map(|cell| self.formulas.cell(cell)))?;
        self.out.write_all(&line.into_inner().map_err(csv::IntoInnerError::into_error)?)
    }
}

fn lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// `[700 × 80]`, for a list too long to show.
fn shape(column: &dyn Array, row: usize) -> Option<String> {
    let items = column.as_list_opt::<i32>().filter(|lists| lists.is_valid(row))?.value(row);
    match items.data_type() {
        DataType::FixedSizeList(_, dim) => Some(format!("[{} × {dim}]", items.len())),
        _ => (items.len() > SHOWN_ITEMS).then(|| format!("[{} values]", items.len())),
    }
}
