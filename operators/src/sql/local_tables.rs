//! Tables in the caller's memory, which a query reads by name.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::TableReference;
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::ast::{self, ObjectName, TableFactor, VisitorMut};

use super::statement::{quoted_path, visit};
use crate::nesting::{Stack, parse_statements};

/// A table that a query may name.
#[derive(Debug)]
pub struct LocalTable {
    /// As [`unknown_tables`] spells it.
    pub name: String,
    /// That of every batch.
    pub schema: SchemaRef,
    /// Its rows, in order.
    pub batches: Vec<RecordBatch>,
}

impl LocalTable {
    pub(super) fn register(self, session: &SessionContext) -> Result<()> {
        let table = MemTable::try_new(self.schema, vec![self.batches])?;
        session.register_table(TableReference::bare(self.name), Arc::new(table)).map(drop)
    }
}

/// The names of the tables that `sql` reads and does not make. One that is not in double quotes is
/// in lower case. SQL that is wrong has none, and running it says what is wrong.
pub fn unknown_tables(sql: &str) -> Vec<String> {
    let find = || Stack::for_sql(sql)?.run(|| names_in(parse_statements(sql)?.into()));
    find().unwrap_or_default()
}

fn names_in(statements: Vec<Statement>) -> Result<Vec<String>> {
    let mut names = BTreeSet::new();
    let mut others = OtherNames::default();
    for mut statement in statements {
        let (references, _) = resolve_table_references(&statement, true)?;
        let bare = references.iter().filter(|reference| reference.schema().is_none());
        names.extend(bare.map(|reference| reference.table().to_string()));
        visit(&mut statement, &mut others);
        if let Statement::CreateExternalTable(table) = &statement {
            others.add(&table.name);
        }
    }
    Ok(names.into_iter().filter(|name| !others.0.contains(&name.to_lowercase())).collect())
}

/// The names, in lower case, of table functions, of files and of the tables that a query makes.
#[derive(Default)]
struct OtherNames(BTreeSet<String>);

impl OtherNames {
    fn add(&mut self, name: &ObjectName) {
        let last = name.0.last().and_then(|part| part.as_ident());
        self.0.extend(last.map(|name| name.value.to_lowercase()));
    }
}

impl VisitorMut for OtherNames {
    type Break = ();

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, args, .. } = table
            && (args.is_some() || quoted_path(name).is_some())
        {
            self.add(name);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<()> {
        match statement {
            ast::Statement::CreateTable(table) => self.add(&table.name),
            ast::Statement::CreateView(view) => self.add(&view.name),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}
