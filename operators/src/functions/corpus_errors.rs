//! The aggregates that give a corpus's error rate: all its errors, over all its words or characters.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StructArray};
use arrow::compute::sum;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Int64Type};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature};
use pipeline_transcript::{ErrorCounts, Unit};

use super::scalar::any_call;
use super::scoring::{PAIR, score_pairs};

const COUNTS: [&str; 5] = ["hits", "substitutions", "deletions", "insertions", "rows"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Answer {
    Rate,
    /// A struct of `rate` and the [`COUNTS`].
    RateAndCounts,
}

pub(super) fn all() -> Vec<AggregateUDF> {
    let aggregates = [
        ("corpus_wer", Unit::Word, Answer::Rate),
        ("corpus_cer", Unit::Character, Answer::Rate),
        ("word_errors", Unit::Word, Answer::RateAndCounts),
        ("character_errors", Unit::Character, Answer::RateAndCounts),
    ];
    let aggregate =
        |(name, unit, answer)| CorpusErrors { name, unit, answer, signature: any_call() };
    aggregates.into_iter().map(aggregate).map(AggregateUDF::from).collect()
}

fn count_fields() -> [Field; 5] {
    COUNTS.map(|name| Field::new(name, DataType::Int64, true))
}

fn answer_fields() -> Fields {
    [Field::new("rate", DataType::Float64, true)].into_iter().chain(count_fields()).collect()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CorpusErrors {
    name: &'static str,
    unit: Unit,
    answer: Answer,
    signature: Signature,
}

impl AggregateUDFImpl for CorpusErrors {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        PAIR.check(self.name, arguments)?;
        Ok(match self.answer {
            Answer::Rate => DataType::Float64,
            Answer::RateAndCounts => DataType::Struct(answer_fields()),
        })
    }

    fn accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        if call.is_distinct {
            return plan_err!("{} takes no DISTINCT; select the distinct rows first", self.name);
        }
        Ok(Box::new(Totals {
            unit: self.unit,
            answer: self.answer,
            counts: ErrorCounts::default(),
        }))
    }

    fn state_fields(&self, call: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let named = |field: Field| {
            let name = format!("{}[{}]", call.name, field.name());
            Arc::new(field.with_name(name))
        };
        Ok(count_fields().map(named).into())
    }
}

#[derive(Debug)]
struct Totals {
    unit: Unit,
    answer: Answer,
    counts: ErrorCounts,
}

impl Accumulator for Totals {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        for counts in score_pairs(arguments, self.unit, ErrorCounts::of)?.into_iter().flatten() {
            self.counts += counts;
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let ErrorCounts { hits, substitutions, deletions, insertions, rows } = self.counts;
        let counts = [hits, substitutions, deletions, insertions, rows];
        Ok(counts.map(|count| ScalarValue::from(count as i64)).into())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let total =
            |index: usize| sum(states[index].as_primitive::<Int64Type>()).unwrap_or(0) as u64;
        let [hits, substitutions, deletions, insertions, rows] = std::array::from_fn(total);
        self.counts += ErrorCounts { hits, substitutions, deletions, insertions, rows };
        Ok(())
    }

    /// With no rows there is no rate, since 0 would pass for a perfect score.
    fn evaluate(&mut self) -> Result<ScalarValue> {
        let rate = ScalarValue::Float64((self.counts.rows > 0).then(|| self.counts.rate()));
        if self.answer == Answer::Rate {
            return Ok(rate);
        }
        let values = [rate].into_iter().chain(self.state()?).map(|value| value.to_array());
        let answer = StructArray::try_new(answer_fields(), values.collect::<Result<_>>()?, None)?;
        Ok(ScalarValue::Struct(Arc::new(answer)))
    }

    fn size(&self) -> usize {
        size_of_val(self)
    }
}
