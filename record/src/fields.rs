//! The fields that only some benchmarks have, and dotted paths such as `latency_s.p99`.

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A JSON object.
pub type Fields = Map<String, Value>;

/// The value at a dotted path. It is null if the path leads through a null, and `None` if the path
/// names a field that is not there.
pub fn lookup<'a>(json: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.')
        .try_fold(json, |value, key| if value.is_null() { Some(value) } else { value.get(key) })
}

pub(crate) fn fields_of(value: &impl Serialize) -> Result<Fields> {
    match serde_json::to_value(value)? {
        Value::Object(fields) => Ok(fields),
        other => bail!("expected named fields, and got {other}"),
    }
}

/// Going through JSON puts each field into its typed place, if it has one, so no key appears twice.
pub(crate) fn merged<T>(target: &T, added: &impl Serialize) -> Result<T>
where
    T: Serialize + DeserializeOwned,
{
    let mut fields = fields_of(target)?;
    fields.extend(fields_of(added)?);
    Ok(serde_path_to_error::deserialize(Value::Object(fields))?)
}
