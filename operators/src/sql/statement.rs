//! What is done to a parsed statement before DataFusion plans it.

use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, ObjectName, Select,
    SelectFlavor, SelectItem, Value, VisitMut, VisitorMut,
};

use super::function::Function;

/// Rewrites the statement, and adds to `models` the name in each call of a model, or `None`.
pub(super) fn prepare(statement: &mut Statement, models: &mut Vec<Option<String>>) {
    visit(statement, &mut Prepare { models });
}

/// Goes through the standard SQL in one of DataFusion's statements.
pub(super) fn visit(statement: &mut Statement, visitor: &mut impl VisitorMut) {
    match statement {
        Statement::Statement(inner) => _ = VisitMut::visit(inner, visitor),
        Statement::Explain(explain) => visit(&mut explain.statement, visitor),
        Statement::CopyTo(copy) => {
            if let CopyToSource::Query(query) = &mut copy.source {
                _ = VisitMut::visit(query, visitor);
            }
        }
        _ => {}
    }
}

/// The name of a function as DataFusion looks it up.
pub(super) fn called_name(name: &ObjectName) -> String {
    name.to_string().trim_matches('"').to_ascii_lowercase()
}

/// The path, if a table is named by one in single quotes.
pub(super) fn quoted_path(name: &ObjectName) -> Option<&str> {
    let [part] = &name.0[..] else { return None };
    part.as_ident().filter(|name| name.quote_style == Some('\'')).map(|name| name.value.as_str())
}

struct Prepare<'a> {
    models: &'a mut Vec<Option<String>>,
}

impl VisitorMut for Prepare<'_> {
    type Break = ();

    /// DataFusion would give a bare `FROM table` no columns.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![SelectItem::Wildcard(Default::default())];
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        quote_fields(expr);
        self.models.extend(called_model(expr));
        ControlFlow::Continue(())
    }
}

/// Lets `audio_info(path).duration` be written. After a call, DataFusion takes only `['duration']`.
fn quote_fields(expr: &mut Expr) {
    if let Expr::CompoundFieldAccess { root, access_chain } = expr
        && matches!(**root, Expr::Function(_) | Expr::Nested(_))
    {
        for access in access_chain {
            if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                let is_quoted = field.quote_style.is_some();
                let name = if is_quoted { field.value.clone() } else { field.value.to_lowercase() };
                *access = AccessExpr::Dot(Expr::value(Value::SingleQuotedString(name)));
            }
        }
    }
}

fn called_model(expr: &Expr) -> Option<Option<String>> {
    let Expr::Function(call) = expr else { return None };
    let FunctionArguments::List(arguments) = &call.args else { return None };
    let called = called_name(&call.name);
    Function::MODELS.iter().find(|function| function.name() == called)?;
    match &arguments.args[..] {
        [_] => Some(None),
        [_, FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(name)))] => {
            name.value.clone().into_string().map(Some)
        }
        _ => None,
    }
}
