//! What every command's help and flags must have in common.

use std::collections::BTreeMap;

use clap::{Command, CommandFactory, Parser};

use crate::Cli;

/// `inspect` is told that its rows are prompts, and `bench concurrency` where its prompts are.
const TWO_MEANINGS: [&str; 1] = ["prompts"];

/// Each with the words that call it.
fn commands() -> Vec<(String, Command)> {
    let (mut found, mut left) = (Vec::new(), vec![("pipeline".to_string(), Cli::command())]);
    while let Some((path, command)) = left.pop() {
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
        left.extend(shown.map(|it| (format!("{path} {}", it.get_name()), it.clone())));
        found.push((path, command));
    }
    found
}

/// The program and its arguments, without variables before them or redirections after.
fn words(line: &str) -> Vec<String> {
    let words = shlex::split(line).unwrap_or_else(|| panic!("a quote is left open: {line}"));
    let command = words.into_iter().skip_while(|word| word.contains('='));
    command.take_while(|word| ![">", ">>", "|", "<", "&", "&&"].contains(&word.as_str())).collect()
}

#[test]
fn every_command_has_examples_of_its_own_and_they_parse() {
    for (path, command) in commands() {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let (_, examples) =
            help.split_once("Examples:\n").unwrap_or_else(|| panic!("{path} has no examples"));
        for line in examples.replace("\\\n", "").lines() {
            let words = words(line);
            assert!(words.join(" ").starts_with(&path), "{path} shows another's example: {line}");
            if let Err(error) = Cli::try_parse_from(words) {
                panic!("{line}\n{error}");
            }
        }
    }
}

#[test]
fn everything_is_described_and_a_flag_is_the_same_everywhere() {
    let mut first_seen = BTreeMap::new();
    for (path, command) in commands() {
        assert!(command.get_about().is_some(), "{path} has no description");
        for argument in command.get_arguments() {
            assert!(argument.get_help().is_some(), "{path}: {} has no help", argument.get_id());
            let Some(name) = argument.get_long().filter(|it| !TWO_MEANINGS.contains(it)) else {
                continue;
            };
            let form = (argument.get_short(), argument.get_action().takes_values());
            let (other, usual) = first_seen.entry(name.to_string()).or_insert((path.clone(), form));
            assert_eq!(form, *usual, "--{name} differs between {path} and {other}");
        }
    }
}

#[test]
fn a_negative_count_is_refused_as_a_value_and_not_as_a_flag() {
    for (path, command) in commands() {
        if command.get_arguments().any(|it| it.get_long() == Some("threads")) {
            let refusal = Cli::try_parse_from(words(&format!("{path} --threads -1")));
            let message = refusal.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(message.contains("expected a whole number"), "{path}: {message}");
        }
    }
}
