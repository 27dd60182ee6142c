//! Uses audio in a DataFusion session of your own: `own_session MANIFEST`.
//!
//! The session has a table of speakers' rates of pay, and a function that rounds up to a cent. They
//! are joined with the manifest, which needs a `speaker` column, to print what each speaker is owed.

use std::error::Error;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility};
use datafusion::prelude::{SessionContext, create_udf};
use pipeline_operators::Engine;
use pipeline_operators::flow::Placement;

fn round_up() -> ScalarUDF {
    let body = |arguments: &[ColumnarValue]| {
        let amounts = ColumnarValue::values_to_arrays(arguments)?.remove(0);
        let rounded: Float64Array =
            amounts.as_primitive::<Float64Type>().unary(|amount| (amount * 100.0).ceil() / 100.0);
        Ok(ColumnarValue::Array(Arc::new(rounded)))
    };
    let number = DataType::Float64;
    create_udf("round_up", vec![number.clone()], number, Volatility::Immutable, Arc::new(body))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let manifest = std::env::args().nth(1).ok_or("usage: own_session MANIFEST")?;

    let session = SessionContext::new();
    let speakers: ArrayRef = Arc::new(StringArray::from(vec!["s0", "s1"]));
    let pay: ArrayRef = Arc::new(Float64Array::from(vec![2.0, 3.0]));
    let rates = RecordBatch::try_from_iter([("speaker", speakers), ("per_minute", pay)])?;
    session.register_batch("rates", rates)?;
    session.register_udf(round_up());

    let installed = Engine::new(Placement::default())?.install(&session, &[], 0);

    // Only the files of the speakers in `rates` are opened.
    let query = format!(
        "SELECT speaker, round_up(sum(audio_info(audio).duration / 60 * per_minute)) AS owed
         FROM read_manifest('{}') AS clips JOIN rates USING (speaker)
         GROUP BY speaker ORDER BY speaker",
        manifest.replace('\'', "''")
    );
    installed.sql(&query).await?.show().await?;
    for failure in installed.failures().first {
        eprintln!("not counted: {failure}");
    }
    Ok(())
}
