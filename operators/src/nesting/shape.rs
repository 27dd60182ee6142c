//! Balances the chains of `AND` and `OR` in parsed SQL, and limits the depth that is left.

use std::ops::ControlFlow;

use datafusion::error::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Select, TableFactor, Value, VisitMut, VisitorMut,
};

const MAX_DEPTH: usize = 1000;
const MAX_SELECTS: usize = 1000;
const MAX_TABLES: usize = 1000;
/// A shorter chain stays as it was written.
const MIN_BALANCED_OPERANDS: usize = 32;

pub(super) fn balance_and_check(tree: &mut impl VisitMut) -> Result<()> {
    match tree.visit(&mut Shape::default()) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(cause) => Err(DataFusionError::Plan(cause)),
    }
}

#[derive(Default)]
struct Shape {
    depth: usize,
    selects: usize,
    tables: usize,
}

impl VisitorMut for Shape {
    type Break = String;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<String> {
        balance(expr);
        self.depth += 1;
        check(self.depth, MAX_DEPTH, "operators in a row, other than AND and OR")
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<String> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, _: &mut Select) -> ControlFlow<String> {
        self.selects += 1;
        check(self.selects, MAX_SELECTS, "SELECTs in one statement")
    }

    fn pre_visit_table_factor(&mut self, _: &mut TableFactor) -> ControlFlow<String> {
        self.tables += 1;
        check(self.tables, MAX_TABLES, "tables in one statement")
    }
}

fn check(count: usize, limit: usize, what: &str) -> ControlFlow<String> {
    if count > limit {
        return ControlFlow::Break(format!("it has too many {what}; the limit is {limit}"));
    }
    ControlFlow::Continue(())
}

/// Rebuilds `((a OR b) OR c) OR d` as `(a OR b) OR (c OR d)`, which means the same.
fn balance(expr: &mut Expr) {
    let Expr::BinaryOp { op: chained @ (BinaryOperator::And | BinaryOperator::Or), .. } = expr
    else {
        return;
    };
    let chained = chained.clone();
    let links = std::iter::successors(Some(&*expr), |link| match link {
        Expr::BinaryOp { left, op, .. } if *op == chained => Some(left),
        _ => None,
    });
    if links.take(MIN_BALANCED_OPERANDS).count() < MIN_BALANCED_OPERANDS {
        return;
    }
    let mut rest = std::mem::replace(expr, Expr::value(Value::Null));
    let mut operands = Vec::new();
    loop {
        match rest {
            Expr::BinaryOp { left, op, right } if op == chained => {
                operands.push(*right);
                rest = *left;
            }
            first => break operands.push(first),
        }
    }
    operands.reverse();
    let join = |left, right| Expr::BinaryOp {
        left: Box::new(left),
        op: chained.clone(),
        right: Box::new(right),
    };
    if let Some(balanced) = join_in_pairs(operands, join) {
        *expr = balanced;
    }
}

/// Joins neighbours, and then neighbouring pairs, until one is left. The order is kept.
pub(super) fn join_in_pairs<T>(mut parts: Vec<T>, join: impl Fn(T, T) -> T) -> Option<T> {
    while parts.len() > 1 {
        let mut unjoined = std::mem::take(&mut parts).into_iter();
        while let Some(left) = unjoined.next() {
            parts.push(match unjoined.next() {
                Some(right) => join(left, right),
                None => left,
            });
        }
    }
    parts.pop()
}
