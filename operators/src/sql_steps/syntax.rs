//! What is wrong with a step's SQL whatever its columns, in plain words.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use datafusion::common::plan_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::Volatility;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, ExprWithAlias, Function, FunctionArguments, Value, visit_expressions,
};
use datafusion::sql::sqlparser::parser::ParserError;
use pipeline_stage::secrets::hide_urls;

use crate::functions;
use crate::nesting::{Stack, parse_condition};

const ONE_ROW: &str = "a step sees one row at a time. Use `pipeline sql` on the job's folder";
/// These are the functions of `pipeline sql` that need more than their row.
const MODEL_FUNCTIONS: [&str; 2] = ["infer", "transcribe"];
const FILE_FUNCTIONS: [&str; 6] = ["audio_info", "clip", "decode", "decode_error", "fbank", "vad"];
/// DataFusion ends some complaints about a user's SQL by blaming itself.
const SELF_BLAME: &str = "This issue was likely caused";
/// DataFusion follows this with a dump of the parsed SQL.
const UNSUPPORTED_TREE: &str = "Unsupported ast node in sqltorel: ";

/// It has functions and no tables, so an expression can reach nothing but its row.
pub(super) static SESSION: LazyLock<SessionState> = LazyLock::new(|| {
    let mut builder = SessionStateBuilder::new().with_default_features();
    builder
        .scalar_functions()
        .get_or_insert_default()
        .extend(functions::all().into_iter().map(Arc::new));
    // These are known only so that a step which calls one is told why it can't.
    builder
        .aggregate_functions()
        .get_or_insert_default()
        .extend(functions::aggregates().into_iter().map(Arc::new));
    builder.build()
});

/// Parses an expression that a step can run. It must be called on the SQL's [`Stack`].
pub(super) fn parse(sql: &str) -> Result<ExprWithAlias> {
    if sql.trim().is_empty() {
        return plan_err!("its SQL is empty");
    }
    let parsed = parse_condition(sql)?;
    if let Some(alias) = &parsed.alias {
        return plan_err!("{:?} is left over at the end", alias.value);
    }
    let check = |expr: &Expr| fault_of(expr).map_or(ControlFlow::Continue(()), ControlFlow::Break);
    match visit_expressions(&parsed.expr, check) {
        ControlFlow::Break(fault) => plan_err!("{fault}"),
        ControlFlow::Continue(()) => Ok(parsed),
    }
}

/// Checks an expression, and returns the names in it, in lower case.
pub(super) fn check(sql: &str) -> Result<BTreeSet<String>> {
    Stack::for_sql(sql)?.run(|| Ok(names_in(&parse(sql)?.expr)))
}

/// As [`check`], for an expression that must be true or false.
pub(super) fn check_condition(sql: &str) -> Result<BTreeSet<String>> {
    Stack::for_sql(sql)?.run(|| {
        let condition = parse(sql)?.expr;
        if is_never_boolean(&condition) {
            return plan_err!("it gives a value, not true or false; compare that with something");
        }
        Ok(names_in(&condition))
    })
}

fn names_in(tree: &Expr) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    _ = visit_expressions(tree, |expr| {
        let name = match expr {
            Expr::Identifier(name) => Some(name),
            Expr::CompoundIdentifier(path) => path.first(),
            _ => None,
        };
        names.extend(name.map(|name| name.value.to_lowercase()));
        ControlFlow::<()>::Continue(())
    });
    names
}

fn is_never_boolean(expr: &Expr) -> bool {
    use BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus, StringConcat};
    match expr {
        Expr::Nested(inner) => is_never_boolean(inner),
        Expr::Value(literal) => !matches!(literal.value, Value::Boolean(_)),
        Expr::BinaryOp { op, .. } => {
            matches!(op, Plus | Minus | Multiply | Divide | Modulo | StringConcat)
        }
        _ => false,
    }
}

fn fault_of(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Subquery(query)
        | Expr::InSubquery { subquery: query, .. }
        | Expr::Exists { subquery: query, .. } => Some(subquery_fault(query)),
        Expr::Value(literal) if matches!(literal.value, Value::Placeholder(_)) => {
            Some(format!("nothing gives a value for {literal}"))
        }
        Expr::Function(call) => fault_of_call(call),
        Expr::BinaryOp { op: op @ (BinaryOperator::Arrow | BinaryOperator::LongArrow), .. } => {
            Some(format!("there is no {op}; read JSON as in json_get(column, 'key')"))
        }
        Expr::BinaryOp { op: BinaryOperator::PGOverlap, .. } => {
            Some("there is no &&; join conditions with AND".into())
        }
        _ => None,
    }
}

fn subquery_fault(query: &impl ToString) -> String {
    format!("it has a subquery ({:.200}), and {ONE_ROW}", hide_urls(&query.to_string()))
}

fn fault_of_call(call: &Function) -> Option<String> {
    let name = call.name.to_string().to_lowercase();
    if let FunctionArguments::Subquery(query) = &call.args {
        return Some(subquery_fault(query));
    }
    let fault = match SESSION.scalar_functions().get(&name) {
        _ if call.over.is_some() => format!("is a window function here, and {ONE_ROW}"),
        Some(function) if function.signature().volatility == Volatility::Immutable => return None,
        Some(_) => {
            "would differ when the job resumes. For a sample or a split, use hash_fraction(id)".into()
        }
        None if SESSION.aggregate_functions().contains_key(&name) => {
            format!("is an aggregate, and {ONE_ROW}")
        }
        None if SESSION.window_functions().contains_key(&name) => {
            format!("is a window function, and {ONE_ROW}")
        }
        None if MODEL_FUNCTIONS.contains(&name.as_str()) => {
            "runs a model. Make the model an earlier step, and use its output's column".into()
        }
        None if FILE_FUNCTIONS.contains(&name.as_str()) => {
            "opens files, so it is for `pipeline sql`. A step has `duration`, `sample_rate` and `num_samples`".into()
        }
        None if name == "md5" => "is not there. Use sha256(), or for a split, hash_fraction()".into(),
        None if name == "unnest" => "makes several rows of one, which a SQL step can't".into(),
        None => return None,
    };
    Some(format!("{name}() {fault}"))
}

/// The cause of an error in planning or running SQL, on one line.
pub(crate) fn plain(error: &DataFusionError) -> String {
    let text = match error.find_root() {
        DataFusionError::SQL(cause, _) => match &**cause {
            ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => cause.clone(),
            other => other.to_string(),
        },
        root => root.message().into_owned(),
    };
    if let Some(tree) = text.strip_prefix(UNSUPPORTED_TREE) {
        let kind = tree.split(|letter: char| !letter.is_alphanumeric()).next().unwrap_or_default();
        return format!("this kind of expression is not supported: {kind}");
    }
    // A regular expression's error lies between lines of tildes.
    let is_noise =
        |line: &str| line.starts_with(SELF_BLAME) || line.chars().all(|mark| mark == '~');
    Vec::from_iter(text.lines().map(str::trim).filter(|line| !is_noise(line))).join(" ")
}
