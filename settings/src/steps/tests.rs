//! Flags and keywords give the same steps in the same order, and a step survives being printed.

use pipeline_flow::{Flow, Input, Placement, Sink, Source, StepSpec};
use pipeline_stage::Device;
use pipeline_stage::secrets::hide_command;
use serde_json::{Value, json};

use super::*;
use crate::keys::Spelling;
use crate::keys::tests::{keywords, typed};
use crate::{run_command, words_of};

fn chain(keys: &Keys) -> Chain {
    keys.read::<StepFlags>().unwrap().chain(|_| ()).unwrap()
}

fn tables() -> Value {
    json!([
        {"use": "vad", "min_seconds": 2.5, "label": "a b", "code": "7"},
        {"where": "a IN (1, 2)"},
        {"model": "first", "batch_size": 4, "option": {"x": "1 '2'"}},
        {"set": {"a b": "concat(a, ',')", "n": 3}},
        {"model": "second", "device": "cpu"},
        {"select": ["a b", "n"]},
    ])
}

#[test]
fn flags_and_keywords_give_the_same_steps_in_order() {
    let flags = r#"--step "vad min-seconds=2.5 label='a b' code='\"7\"'" --step 'WHERE a IN (1, 2)'
        --step "model first batch-size=4 option=\"x=1 '2'\"" --step "set \"a b\" = concat(a, ','), n=3"
        --model second --step 'select "a b", n' --for second device=cpu"#;
    let found = chain(&typed::<StepFlags>(flags));
    let steps = found.steps();
    let settings = json!({"min_seconds": 2.5, "label": "a b", "code": "7"});
    assert_eq!(steps[0], StepSpec::Use { name: "vad".into(), settings });
    assert_eq!(steps[1], StepSpec::Where("a IN (1, 2)".into()));
    assert_eq!(steps[3].sql().unwrap(), r#"set "a b" = concat(a, ','), n = 3"#);
    assert_eq!(steps[4].model().unwrap().name, "second");
    assert_eq!(steps[5], StepSpec::Select(vec!["a b".into(), "n".into()]));
    assert_eq!(found.specs[0].batch_size, Some(4));
    assert_eq!(found.specs[1].device, Device::Cpu);

    let dicts = keywords::<StepFlags>(json!({"step": tables()})).unwrap();
    let recorded = shlex::try_join(words_of(&dicts).iter().map(String::as_str)).unwrap();
    for keys in [dicts, typed::<StepFlags>(&recorded)] {
        let same = chain(&keys);
        assert_eq!(same.steps(), steps, "{recorded}");
        assert_eq!(same.specs, found.specs);
    }
}

#[test]
fn a_benchmarks_command_has_its_steps() {
    let found = chain(&keywords::<StepFlags>(json!({"step": tables()})).unwrap());
    let flow = Flow::new(Source::new(Input::Path("in".into())), found.steps(), Sink::Rows);
    let placement = Placement { models: found.placements(), ..Placement::default() };
    let command = run_command(&flow, &placement).unwrap();
    let same = chain(&typed::<StepFlags>(&command[command.find("--step").unwrap()..]));
    assert_eq!(same.steps(), found.steps());
    assert_eq!(same.specs, found.specs);
}

#[test]
fn any_names_and_values_survive_being_printed() {
    let pieces = ["a", "É", " ", ",", "=", "\"", "'", "(", "]", "\\", "#", "1", "true", "$"];
    for seed in 0..pieces.len().pow(3) {
        let piece = |place: u32| pieces[seed / pieces.len().pow(place) % pieces.len()];
        let text = [0, 1, 2].map(piece).concat();
        let literal = format!("f('{}', [1, 2]) = 3", text.replace('\'', "''"));
        let tables = [
            json!({"select": [text, "b"]}),
            json!({"set": {&text: literal, "z": "1"}}),
            json!({"use": "step", "value": text, "list": [text, 1]}),
        ];
        for table in tables {
            let printed = StepEntry::of_value(table.clone(), Spelling::Key).unwrap().text();
            assert_eq!(printed.parse::<StepEntry>().unwrap().into_value(), table, "{printed}");
        }
    }
}

#[test]
fn a_mistake_in_a_step_is_named() {
    let cases = [
        (json!("where"), "nothing follows `where`"),
        (json!("where=a > 1"), "expected 'where SQL'"),
        (json!("set a"), "expected NAME = SQL"),
        (json!("set a = 1, a = 2"), "it sets \"a\" twice"),
        (json!("vad 3"), "expected KEY=VALUE"),
        (json!("vad a='"), "a quote is left open"),
        (json!({"where": ["a"]}), "where: expected SQL"),
        (json!({"set": {"a": [1]}}), "set: a: expected SQL"),
        (json!({"select": [true]}), "select: expected a list"),
        (json!(3), "expected a table"),
    ];
    let check = |step| {
        StepFlags::check(&keywords::<StepFlags>(json!({"step": ["select a", step]})).unwrap())
    };
    for (step, cause) in cases {
        let message = check(step).unwrap_err().to_string();
        assert!(message.starts_with("step 1: ") && message.contains(cause), "{message}");
    }
    for step in [json!({"where": "a", "device": "cpu"}), json!({"model": "m", "devise": "cpu"})] {
        assert!(matches!(check(step), Err(KeyError::Unknown(_))));
    }
    let both = keywords::<StepFlags>(json!({"model": "m", "step": "select a"})).unwrap();
    let error = both.read::<StepFlags>().unwrap().chain(|_| ()).unwrap_err();
    assert!(error.to_string().contains("make each model a step"));
}

#[test]
fn a_recorded_step_has_no_secret() {
    let words = [
        "--step",
        "model m device=cpu option=\"api_key=hunter2 hunter2\"",
        "--step=vad token=hunter2",
        "--step",
        "where key = 'https://host.invalid/?sig=hunter2'",
    ];
    let shown = hide_command(&words.map(String::from));
    assert_eq!(shown[1], "model m device=cpu option=api_key=***");
    assert_eq!(shown[2], "--step=vad token=***");
    assert!(shown[4].starts_with("where key = ") && !shown[4].contains("hunter2"));
    assert_eq!(hide_command(&shown), shown);
}
