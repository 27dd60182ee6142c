//! Which of a model's options are secret, by their names and by their values.

use super::HIDDEN;
use super::urls::{has_unclear_login, hide_logins, hide_paths, hide_urls};

/// A name that holds one of these anywhere is a secret's, whatever its value.
const SECRET_STEMS: [&str; 16] = [
    "secret",
    "passw",
    "passphrase",
    "passcode",
    "accesscode",
    "activationcode",
    "invitecode",
    "securitycode",
    "credential",
    "bearer",
    "cookie",
    "signature",
    "apikey",
    "authoriz",
    "authoris",
    "authentic",
];
/// The same, for a whole word of the name.
const SECRET_WORDS: [&str; 15] = [
    "pwd", "pw", "pin", "otp", "dsn", "jwt", "pat", "sas", "sig", "cred", "creds", "private",
    "psk", "totp", "hmac",
];
/// A word that ends so is a secret's too, unless the value is a small number or a truth value.
const DOUBTFUL_ENDINGS: [&str; 5] = ["key", "keys", "token", "tokens", "auth"];
/// The same, for a whole word.
const DOUBTFUL_WORDS: [&str; 10] = [
    "pass",
    "header",
    "headers",
    "session",
    "webhook",
    "login",
    "connection",
    "license",
    "access",
    "salt",
];
/// A long number is more likely a secret than a count or an id.
const MAX_COUNT_CHARACTERS: usize = 7;

/// How the keys of well-known services start.
const TOKEN_PREFIXES: [&str; 16] = [
    "sk-",
    "sk_",
    "rk_",
    "gsk_",
    "hf_",
    "ghp_",
    "gho_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "xoxp-",
    "AKIA",
    "ASIA",
    "AIza",
    "eyJ",
];
const MIN_PREFIXED_TOKEN_BYTES: usize = 20;
const MIN_RANDOM_BYTES: usize = 24;
/// The values of options with these words look random, and say which weights or code ran.
const DIGEST_WORDS: [&str; 8] =
    ["revision", "rev", "commit", "sha", "hash", "digest", "checksum", "seed"];

/// An option's value as it may be stored and shown.
pub fn hide_option(name: &str, value: &str) -> String {
    let shown = hide_parts(name, value);
    // If hiding one part brings another to light, the value is too tangled to show at all.
    if hide_parts(name, &shown) == shown { shown } else { HIDDEN.into() }
}

fn hide_parts(name: &str, value: &str) -> String {
    let shown = hide_logins(&hide_urls(value));
    if is_secret(name, value)
        || has_unclear_login(value)
        || holds_named_secret(&shown)
        || holds_secret_flag(&shown)
    {
        return HIDDEN.into();
    }
    let shown = hide_paths(&shown);
    let is_path = ["/", "./", "../", "~/"].iter().any(|start| value.starts_with(start));
    let is_digest = words_of(name).iter().any(|word| DIGEST_WORDS.contains(&word.as_str()));
    if is_path || is_digest { shown } else { hide_tokens(&shown) }
}

fn is_secret(name: &str, value: &str) -> bool {
    let words = words_of(name);
    let joined = words.concat();
    let is_certain = SECRET_STEMS.iter().any(|stem| joined.contains(stem))
        || words.iter().any(|word| SECRET_WORDS.contains(&word.as_str()));
    let is_doubtful = words.iter().any(|word| {
        DOUBTFUL_WORDS.contains(&word.as_str())
            || DOUBTFUL_ENDINGS.iter().any(|ending| word.ends_with(ending))
    });
    let is_switch = ["", "true", "false", "none"].contains(&value.to_lowercase().as_str());
    let is_count = value.len() <= MAX_COUNT_CHARACTERS && value.parse::<f64>().is_ok();
    !is_switch && (is_certain || is_doubtful && !is_count)
}

/// The words of `api_key`, `X-Api-Key` or `apiKey2`, in lower case.
fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for character in name.chars() {
        if character.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(if character.is_alphabetic() { character } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// Whether the value has settings of its own with a secret among them, as JSON, a header or a
/// connection string may.
fn holds_named_secret(value: &str) -> bool {
    let is_padding = |character: char| " \t\"'".contains(character);
    let is_named_secret = |(at, _): (usize, &str)| {
        let before = value[..at].trim_end_matches(is_padding);
        let after = value[at + 1..].trim_start_matches(is_padding);
        let name = before.rsplit(|character| !is_token_character(character)).next();
        let inner = after.split(|character| " \"',;&}".contains(character)).next();
        name.zip(inner).is_some_and(|(name, inner)| is_secret(name, inner))
    };
    value.starts_with("Bearer ") || value.match_indices([':', '=']).any(is_named_secret)
}

/// Whether the value is a command line, or a list of its words, with one such as `--api-key KEY`.
fn holds_secret_flag(value: &str) -> bool {
    let is_separator = |character: char| character.is_whitespace() || "\"',[]".contains(character);
    let words = || value.split(is_separator).filter(|word| !word.is_empty());
    let is_flag = |word: &str| word.starts_with('-') && word.chars().all(is_token_character);
    words().zip(words().skip(1)).any(|(word, next)| is_flag(word) && is_secret(word, next))
}

pub(super) fn is_token_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_".contains(character)
}

fn hide_tokens(text: &str) -> String {
    let mut shown = String::new();
    for piece in text.split_inclusive(|character| !is_token_character(character)) {
        let word = piece.trim_end_matches(|character| !is_token_character(character));
        shown += if is_token(word) { HIDDEN } else { word };
        shown += &piece[word.len()..];
    }
    shown
}

fn is_token(word: &str) -> bool {
    let is_random = |run: &str| {
        run.len() >= MIN_RANDOM_BYTES
            && run.contains(|character: char| character.is_ascii_digit())
            && run.contains(|character: char| character.is_ascii_alphabetic())
    };
    let has_prefix = TOKEN_PREFIXES.iter().any(|prefix| word.starts_with(prefix));
    has_prefix && word.len() >= MIN_PREFIXED_TOKEN_BYTES || word.split(['-', '_']).any(is_random)
}
