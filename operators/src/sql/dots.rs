//! Lets `audio_info(path).duration` be written. After a call, DataFusion takes only `['duration']`.

use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{AccessExpr, Expr, Value, VisitMut, visit_expressions_mut};

pub(super) fn allow_fields_of_calls(statement: &mut Statement) {
    match statement {
        Statement::Statement(inner) => quote_fields(inner),
        Statement::Explain(explain) => allow_fields_of_calls(&mut explain.statement),
        Statement::CopyTo(copy) => {
            if let CopyToSource::Query(query) = &mut copy.source {
                quote_fields(query);
            }
        }
        _ => {}
    }
}

fn quote_fields(tree: &mut impl VisitMut) {
    _ = visit_expressions_mut(tree, |expr| {
        if let Expr::CompoundFieldAccess { root, access_chain } = expr
            && matches!(**root, Expr::Function(_) | Expr::Nested(_))
        {
            for access in access_chain {
                if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                    let name = if field.quote_style.is_some() {
                        field.value.clone()
                    } else {
                        field.value.to_lowercase()
                    };
                    *access = AccessExpr::Dot(Expr::value(Value::SingleQuotedString(name)));
                }
            }
        }
        ControlFlow::<()>::Continue(())
    });
}
