//! What is done to a parsed statement before DataFusion plans it.

use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Value, visit_expressions_mut,
};

use super::function::Function;

/// Rewrites the statement, and adds to `models` the name in each call of a model, or `None`.
pub(super) fn prepare(statement: &mut Statement, models: &mut Vec<Option<String>>) {
    let visit = |expr: &mut Expr| {
        quote_fields(expr);
        models.extend(called_model(expr));
        ControlFlow::<()>::Continue(())
    };
    match statement {
        Statement::Statement(inner) => _ = visit_expressions_mut(inner, visit),
        Statement::Explain(explain) => prepare(&mut explain.statement, models),
        Statement::CopyTo(copy) => {
            if let CopyToSource::Query(query) = &mut copy.source {
                _ = visit_expressions_mut(query, visit);
            }
        }
        _ => {}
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
    let called = call.name.to_string().trim_matches('"').to_ascii_lowercase();
    Function::MODELS.iter().find(|function| function.name() == called)?;
    match &arguments.args[..] {
        [_] => Some(None),
        [_, FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(name)))] => {
            name.value.clone().into_string().map(Some)
        }
        _ => None,
    }
}
