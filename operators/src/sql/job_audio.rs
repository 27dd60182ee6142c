//! Gives a job's table an `audio` column in the queries that ask for one.
//!
//! `SELECT *` from a job is its table as written, which CSV can hold and which needs none of the
//! job's recordings. DataFusion has no hidden columns, so a query that names `audio` is rewritten
//! to pass `read_manifest` a flag.

use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, TableAlias,
    TableFactor, TableFunctionArgs, Value, VisitorMut,
};
use pipeline_datasets::storage::Storage;

use super::clip::AUDIO;
use super::function::Function;
use super::job_table::{AudioUse, find_job};
use super::manifest::READ_MANIFEST;
use super::statement::{called_name, quoted_path, visit};

/// The statements are taken together, since one may read a view that another makes.
pub(super) fn request(statements: &mut [Statement], storage: &Storage) {
    let mut found = FindUse(AudioUse::None);
    statements.iter_mut().for_each(|statement| visit(statement, &mut found));
    if let Some(flag) = found.0.flag() {
        let mut add_flag = AddFlag { flag, storage };
        statements.iter_mut().for_each(|statement| visit(statement, &mut add_flag));
    }
}

struct FindUse(AudioUse);

impl VisitorMut for FindUse {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if hears_audio(expr) {
            self.0 = AudioUse::Heard;
        } else if names_audio(expr) {
            self.0 = self.0.max(AudioUse::Named);
        }
        ControlFlow::Continue(())
    }
}

fn names_audio(expr: &Expr) -> bool {
    let is_audio = |name: &Ident| name.value.eq_ignore_ascii_case(AUDIO);
    match expr {
        Expr::Identifier(name) => is_audio(name),
        Expr::CompoundIdentifier(names) => names.iter().any(is_audio),
        _ => false,
    }
}

fn hears_audio(expr: &Expr) -> bool {
    let Expr::Function(call) = expr else { return false };
    let FunctionArguments::List(arguments) = &call.args else { return false };
    let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(source))) = arguments.args.first() else {
        return false;
    };
    let called = called_name(&call.name);
    names_audio(source) && Function::ALL.iter().any(|function| function.name() == called)
}

struct AddFlag<'a> {
    flag: &'static str,
    storage: &'a Storage,
}

impl VisitorMut for AddFlag<'_> {
    type Break = ();

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<()> {
        let TableFactor::Table { name, alias, args, .. } = table else {
            return ControlFlow::Continue(());
        };
        let is_job = |path: &&str| args.is_none() && find_job(self.storage, path).is_some();
        if let Some(path) = quoted_path(name).filter(is_job).map(String::from) {
            *args = Some(TableFunctionArgs { args: vec![text_argument(&path)], settings: None });
            *name = ObjectName::from(vec![Ident::new(READ_MANIFEST)]);
            let name = Ident::with_quote('"', path);
            alias.get_or_insert(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        }
        if let Some(arguments) = args.as_mut().filter(|_| called_name(name) == READ_MANIFEST) {
            arguments.args.push(text_argument(self.flag));
        }
        ControlFlow::Continue(())
    }
}

fn text_argument(text: &str) -> FunctionArg {
    FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::value(Value::SingleQuotedString(text.into()))))
}
