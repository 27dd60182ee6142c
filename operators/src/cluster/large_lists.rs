//! Carries `LargeList` columns across the network as `List`, since arrow-flight 59 garbles them.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::StreamExt;
use pipeline_datasets::input::converted;
use serde::{Deserialize, Serialize};

use crate::columns::BatchStream;
use crate::step::{Step, StepContext};

/// A key in the metadata of the field of a list that was large.
const WAS_LARGE: &str = "pipeline.large_list";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum LargeLists {
    /// Before the rows are sent.
    Narrow,
    /// After they are received.
    Restore,
}

impl LargeLists {
    pub(super) fn are_in(schema: &Schema) -> bool {
        schema.fields().iter().any(|field| Self::Narrow.field(field) != *field)
    }

    fn field(self, field: &FieldRef) -> FieldRef {
        let mut metadata = field.metadata().clone();
        let kind = match field.data_type() {
            DataType::LargeList(item) if self == Self::Narrow => {
                metadata.insert(WAS_LARGE.into(), String::new());
                DataType::List(self.field(item))
            }
            DataType::List(item) => match metadata.remove(WAS_LARGE) {
                Some(_) => DataType::LargeList(self.field(item)),
                None => DataType::List(self.field(item)),
            },
            DataType::FixedSizeList(item, len) => DataType::FixedSizeList(self.field(item), *len),
            DataType::Map(entries, is_sorted) => DataType::Map(self.field(entries), *is_sorted),
            DataType::Struct(fields) => {
                DataType::Struct(fields.iter().map(|field| self.field(field)).collect())
            }
            _ => return Arc::clone(field),
        };
        Field::clone(field).with_data_type(kind).with_metadata(metadata).into()
    }
}

impl Step for LargeLists {
    const NAME: &'static str = "LargeListsExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let fields = Vec::from_iter(input.fields().iter().map(|field| self.field(field)));
        Ok(Schema::new_with_metadata(fields, input.metadata().clone()).into())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let schema = context.schema;
        let convert = move |rows: Result<RecordBatch>| {
            let rows = rows?;
            let columns = rows.columns().iter().zip(schema.fields());
            let columns = columns.map(|(values, field)| converted(values, field.data_type()));
            Ok(RecordBatch::try_new(Arc::clone(&schema), columns.collect::<Result<_, _>>()?)?)
        };
        Ok(input.map(convert).boxed())
    }
}

impl fmt::Display for LargeLists {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}
