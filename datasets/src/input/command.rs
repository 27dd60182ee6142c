//! The shell commands that Kaldi and lhotse list in place of files. None is ever run: one that only
//! converts a file is replaced by that file.

/// A program, its options that change no sample, and those of them that take a value.
const CONVERTERS: [(&str, &[&str], &[&str]); 5] = [
    ("cat", &[], &[]),
    (
        "flac",
        &[
            "-c", "-d", "-s", "-cd", "-dc", "-cds", "-dcs", "-scd", "-sdc", "--decode", "--stdout",
            "--silent",
        ],
        &[],
    ),
    ("sph2pipe", &["-p"], &["-f", "-c"]),
    ("sox", &["-"], &["-t"]),
    (
        "ffmpeg",
        &["-", "pipe:1", "-i", "-nostdin", "-hide_banner", "-y"],
        &["-f", "-v", "-loglevel"],
    ),
];

/// The file that `command` converts, and the channel that it picks, from 0.
pub(super) fn converted_file(command: &str) -> Result<(&str, Option<u32>), String> {
    parse(command).ok_or_else(|| {
        format!("{command:.200?} is a shell command, and commands are never run; list the audio file itself")
    })
}

fn parse(command: &str) -> Option<(&str, Option<u32>)> {
    if command.contains(['|', ';', '&', '$', '`', '<', '>', '\\', '*', '?']) {
        return None;
    }
    let mut words = words(command)?.into_iter();
    let program = words.next()?.rsplit('/').next()?;
    let (_, switches, valued) = CONVERTERS.iter().find(|(name, ..)| *name == program)?;
    let (mut file, mut channel) = (None, None);
    while let Some(word) = words.next() {
        if valued.contains(&word) {
            match (word, words.next()?) {
                ("-c", number) => channel = Some(number.parse::<u32>().ok()?.checked_sub(1)?),
                // Anything else could be raw samples, or lossy.
                ("-t" | "-f", format) if !["wav", "rif", "flac", "sph"].contains(&format) => {
                    return None;
                }
                _ => {}
            }
        } else if !switches.contains(&word)
            && (word.starts_with('-') || file.replace(word).is_some())
        {
            return None;
        }
    }
    Some((file?, channel))
}

/// `None` unless quotes are only around whole words.
fn words(command: &str) -> Option<Vec<&str>> {
    let (mut words, mut rest) = (Vec::new(), command.trim());
    while let Some(first) = rest.chars().next() {
        let (word, after) = match first {
            '"' | '\'' => rest[1..].split_once(first)?,
            _ => Some(rest.split_once(char::is_whitespace).unwrap_or((rest, "")))
                .filter(|(word, _)| !word.contains(['"', '\'']))?,
        };
        words.push(word);
        rest = after.trim_start();
    }
    Some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_conversion_stands_for_its_file() {
        assert_eq!(parse("flac -c -d -s a.flac"), Some(("a.flac", None)));
        assert_eq!(parse("/opt/sph2pipe -f wav -p -c 2 'a b.sph'"), Some(("a b.sph", Some(1))));
        assert_eq!(parse("ffmpeg -v 8 -i \"a.m4a\" -f wav -"), Some(("a.m4a", None)));
        let others = [
            "sox a.wav -t wav - speed 0.9",
            "sox a.wav -r 8000 -t wav -",
            "sox -t ul a.raw -t wav -",
            "sph2pipe -f wav -t 1:2 a.sph",
            "sph2pipe -c 0 a.sph",
            "flac -cd a.flac | sox - -t wav -",
            "cat a.wav b.wav",
            "cat $HOME/a.wav",
            "cat 'a.wav",
            "touch a.wav",
            "",
        ];
        assert_eq!(others.map(parse), [None; 11]);
    }
}
