//! Lets a benchmark's list be written with spaces, as in `--modes a b`.
//!
//! Clap could take several values for a flag, but it would then take the input for one of them.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, Command};

/// The command line, with a list's flag repeated before each further value.
pub(crate) fn spell_out_lists(cli: &Command, words: Vec<OsString>) -> Vec<OsString> {
    let named = |place: usize| words.get(place).map_or(Default::default(), |word| word.as_os_str());
    let Some(bench) = cli.find_subcommand(named(1)).filter(|found| found.get_name() == "bench")
    else {
        return words;
    };
    let command = bench.find_subcommand(named(2)).unwrap_or(bench);
    let takes_input = command.get_positionals().next().is_some();
    let mut spelt = Vec::new();
    let mut rest = words.into_iter().peekable();
    while let Some(word) = rest.next() {
        let list = list_flag(command, &word);
        spelt.push(word.clone());
        if word == "--" {
            break;
        }
        let Some(list) = list else { continue };
        spelt.extend(rest.next());
        let is_value = |next: &OsString| {
            let text = next.to_str().filter(|text| !text.starts_with('-'));
            text.is_some_and(|text| !takes_input || !could_be_input(list, text))
        };
        while let Some(value) = rest.next_if(is_value) {
            spelt.extend([word.clone(), value]);
        }
    }
    spelt.extend(rest);
    spelt
}

fn list_flag<'a>(command: &'a Command, word: &OsString) -> Option<&'a Arg> {
    let name = word.to_str()?.strip_prefix("--")?;
    let mut lists = command.get_arguments().filter(|flag| flag.get_value_delimiter().is_some());
    lists.find(|flag| {
        flag.get_long() == Some(name) || flag.get_all_aliases().unwrap_or_default().contains(&name)
    })
}

/// Whether a word names a file, or is no value of the list that it follows.
fn could_be_input(list: &Arg, word: &str) -> bool {
    let parser = list.get_value_parser().clone();
    // A list of workers takes any text, and an input may be a pattern or a URL.
    let has_port = word.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let is_vague = parser.type_id() == TypeId::of::<String>() && !has_port;
    let probe =
        Command::new("probe").arg(Arg::new("value").value_parser(parser).value_delimiter(','));
    is_vague || Path::new(word).exists() || probe.try_get_matches_from(["probe", word]).is_err()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn spelt(line: &str) -> String {
        let words = format!("pipeline bench {line}").split(' ').map(OsString::from).collect();
        let words = spell_out_lists(&crate::Cli::command(), words);
        words[2..].join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn further_values_get_the_flag_and_the_input_does_not() {
        assert_eq!(
            spelt("placement --modes lazy_local eager_local,model_only clips/ --batch-sizes 1 2"),
            "placement --modes lazy_local --modes eager_local,model_only clips/ --batch-sizes 1 --batch-sizes 2"
        );
        assert_eq!(spelt("rtf --modes a b --quick"), "rtf --modes a --modes b --quick");
        assert_eq!(
            spelt("--lazy --cluster a:1 b:2 s3://c"),
            "--lazy --cluster a:1 --cluster b:2 s3://c"
        );
        for unchanged in
            ["--modes lazy_local *.wav", "--lazy --seed 1 2", "--lazy -- --threads 1 2"]
        {
            assert_eq!(spelt(unchanged), unchanged);
        }
    }
}
