//! Flags, keys and keywords give the same settings, and are refused under their own names.

use std::path::PathBuf;

use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{KeyError, Keys};
use crate::values::{Count, Size};

pub(crate) fn typed<T: Args>(flags: &str) -> Keys {
    let command = Keys::command_of::<T>().no_binary_name(true);
    let matches = command.clone().try_get_matches_from(shlex::split(flags).unwrap()).unwrap();
    Keys::of_flags(&command, &matches).unwrap()
}

pub(crate) fn keywords<T: Args>(table: Value) -> Result<Keys, KeyError> {
    Keys::of_keywords(&Keys::command_of::<T>(), &table.to_string())
}

#[derive(Args, Deserialize, Debug, PartialEq)]
struct Example {
    input: PathBuf,
    #[arg(long = "where")]
    filter: Option<String>,
    #[arg(long, alias = "sizes", value_delimiter = ',', default_value = "1,2")]
    batch_size: Vec<Count<8>>,
    #[command(flatten)]
    limit: Group,
}

#[derive(Args, Deserialize, Debug, PartialEq)]
struct Group {
    #[arg(long, default_value = "1kB")]
    limit: Size,
    #[arg(long, conflicts_with = "filter")]
    keep_all: bool,
    #[arg(long)]
    scale: Option<f32>,
}

fn read(table: Value) -> Result<Example, KeyError> {
    keywords::<Example>(table)?.read()
}

#[test]
fn flags_and_keywords_give_the_same_settings() {
    let flags = typed::<Example>("7 --where x --batch-size 3,4 --batch-size 5 --scale 0.1");
    let expected = Example {
        input: "7".into(),
        filter: Some("x".into()),
        batch_size: vec![Count(3), Count(4), Count(5)],
        limit: Group { limit: Size(1000), keep_all: false, scale: Some(0.1) },
    };
    assert_eq!(flags.read::<Example>().unwrap(), expected);
    for sizes in [json!([3, 4, 5]), json!("3,4,5"), json!(["3,4", 5.0])] {
        let table =
            json!({"input": 7, "where": "x", "sizes": sizes, "scale": 0.1, "keep_all": false});
        assert_eq!(read(table).unwrap(), expected);
    }
}

#[test]
fn what_is_not_given_has_the_flags_default() {
    let found = read(json!({"input": "a", "batch_size": [], "limit": null})).unwrap();
    assert_eq!(found.batch_size, [Count(1), Count(2)]);
    assert_eq!(found, typed::<Example>("a").read().unwrap());
}

#[test]
fn a_mistake_is_refused_under_its_own_name() {
    let cases = [
        (json!({"input": null}), "input: it must be given"),
        (json!({"batch_size": [1, 9]}), "batch_size: expected a whole number from 1 to 8"),
        (json!({"limit": "big"}), "limit: expected a size"),
        (json!({"where": ["a"]}), "where: expected one value, not a list"),
        (json!({"scale": true}), "scale: expected text or a number"),
        (json!({"keep_all": 1}), "keep_all: expected true or false"),
        (json!({"keep_all": true, "where": "x"}), "keep_all cannot be used with where"),
        (json!({"batch_size": 1, "sizes": 2}), "sizes is given twice"),
        (json!({"bach_size": 1}), "\"bach_size\" is no setting; did you mean \"batch_size\"?"),
        (json!({"zzz": 1}), "\"zzz\" is no setting; the settings are input, where, batch_size"),
    ];
    for (mut table, expected) in cases {
        table.as_object_mut().unwrap().entry("input").or_insert("a".into());
        let message = read(table).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}
