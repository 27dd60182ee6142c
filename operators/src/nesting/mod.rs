//! Long SQL either works, or is refused at a stated limit. It never overflows the stack.
//!
//! DataFusion clones, compares, evaluates and drops its trees by recursion, and `a OR b OR …` is as
//! deep as it is long. So we count the SQL's terms before parsing it, and give the work a stack
//! that holds a tree of that depth. Planning a deep tree is also slow, so chains of `AND` and `OR`
//! are balanced, and other depth has a limit.

mod runtime;
mod shape;
mod tokens;

use std::collections::VecDeque;

use datafusion::common::plan_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::Expr;
use datafusion::sql::parser::{CopyToSource, DFParser, Statement};
use datafusion::sql::sqlparser::ast::ExprWithAlias;
use datafusion::sql::sqlparser::parser::ParserError;

const MAX_TERMS: usize = 100_000;
/// The parser's own limit. Nested types have the same.
const MAX_LEVELS: usize = 50;
/// A statement's own clauses take a few of the parser's levels.
const LEVELS_OF_CLAUSES: usize = 4;
/// Above the largest frame of any recursion in DataFusion and its parser. Only the pages that
/// are used take memory.
const STACK_BYTES_PER_TERM: usize = 8 << 10;
/// For the frames that don't repeat.
const BASE_STACK_BYTES: usize = 256 << 10;
/// A thread of Rust's or tokio's has 2 MiB.
const USUAL_STACK_BYTES: usize = 2 << 20;

/// The stack that is enough for any work on one piece of SQL.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stack {
    bytes: usize,
}

impl Stack {
    /// # Errors
    /// If the SQL is too long, or is not made of SQL's tokens.
    pub(crate) fn for_sql(sql: &str) -> Result<Self> {
        let terms = tokens::count_terms(sql)?;
        if terms > MAX_TERMS {
            return plan_err!(
                "it has {terms} names, keywords and operators, and the limit is {MAX_TERMS}; a list in IN (…) may be of any length"
            );
        }
        Ok(Self { bytes: BASE_STACK_BYTES + terms * STACK_BYTES_PER_TERM })
    }

    /// Whether any thread has this much.
    pub(crate) fn is_usual(self) -> bool {
        self.bytes <= USUAL_STACK_BYTES
    }

    /// Runs `work` on this thread, and on a new stack if too little of the thread's own is left.
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        stacker::maybe_grow(self.bytes, self.bytes + USUAL_STACK_BYTES, work)
    }
}

/// Parses one expression. It must be called on the SQL's [`Stack`].
pub(crate) fn parse_condition(sql: &str) -> Result<ExprWithAlias> {
    let mut condition = DFParser::parse_sql_into_expr(sql).map_err(|error| explain(error, sql))?;
    shape::balance_and_check(&mut condition)?;
    Ok(condition)
}

/// Parses a query's statements. It must be called on the SQL's [`Stack`].
pub(crate) fn parse_statements(sql: &str) -> Result<VecDeque<Statement>> {
    let mut statements = DFParser::parse_sql(sql).map_err(|error| explain(error, sql))?;
    statements.iter_mut().try_for_each(balance_and_check)?;
    Ok(statements)
}

fn balance_and_check(statement: &mut Statement) -> Result<()> {
    match statement {
        Statement::Statement(inner) => shape::balance_and_check(inner),
        Statement::Explain(explain) => balance_and_check(&mut explain.statement),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => shape::balance_and_check(query),
            CopyToSource::Relation(_) => Ok(()),
        },
        _ => Ok(()),
    }
}

/// At its limit, the parser may take a keyword for a name, and then complain of what follows.
fn explain(error: DataFusionError, sql: &str) -> DataFusionError {
    let DataFusionError::SQL(cause, _) = error.find_root() else { return error };
    let is_too_deep = **cause == ParserError::RecursionLimitExceeded
        || tokens::count_levels(sql).is_ok_and(|levels| levels + LEVELS_OF_CLAUSES >= MAX_LEVELS);
    if !is_too_deep {
        return error;
    }
    DataFusionError::Plan(format!(
        "its brackets, CASEs and subqueries are nested too deeply; the limit is {MAX_LEVELS} levels"
    ))
}

/// All the `parts`, joined by `AND` in a balanced tree. `None` if there are none.
pub(crate) fn conjunction(parts: Vec<Expr>) -> Option<Expr> {
    shape::join_in_pairs(parts, Expr::and)
}
