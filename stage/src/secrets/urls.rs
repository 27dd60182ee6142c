//! The secrets that a URL can hold: a user and password, a token in its path, and a signed query.

use super::HIDDEN;

const AFTER_SCHEME: &str = "://";
/// At a URL's end, these more likely belong to the sentence around it.
const PUNCTUATION: [char; 6] = [':', ';', ',', '.', ')', '\''];
/// The path after one of these names a file, and holds no token.
const STORAGE_SCHEMES: [&str; 4] = ["s3", "gs", "hf", "file"];
/// A part of a path that is as short as `v1` or `api` is no token.
const MAX_SHOWN_SEGMENT_BYTES: usize = 3;

/// `text` with the user, password, query and fragment of each URL hidden.
pub fn hide_urls(text: &str) -> String {
    let mut shown = String::new();
    for piece in text.split_inclusive(ends_url) {
        let word = piece.trim_end_matches(ends_url);
        match word.split_once(AFTER_SCHEME) {
            Some((scheme, rest)) => shown += &hide_url(scheme, rest),
            None => shown += word,
        }
        shown += &piece[word.len()..];
    }
    shown
}

fn ends_url(character: char) -> bool {
    character.is_whitespace() || "\"<>`".contains(character)
}

/// `rest` may hold further URLs, as a list of workers does.
fn hide_url(scheme: &str, rest: &str) -> String {
    let mut shown = String::from(scheme);
    for part in rest.split(AFTER_SCHEME) {
        shown += AFTER_SCHEME;
        match end_of_login(part) {
            Some(at) => shown.extend([HIDDEN, &part[at..]]),
            None => shown += part,
        }
    }
    let Some(mark) = shown[scheme.len()..].find(['?', '#']).map(|at| scheme.len() + at) else {
        return shown;
    };
    let (address, query) = shown.split_at(mark + 1);
    let secret = query.trim_end_matches(PUNCTUATION);
    // In a bucket, `?` is also a wildcard, and `#` names a clip inside a file.
    let is_key = scheme.ends_with("s3") && !(address.ends_with('?') && secret.contains('='));
    if is_key || secret.is_empty() {
        return shown;
    }
    format!("{address}{HIDDEN}{}", &query[secret.len()..])
}

/// Where the `@` after a user and password is, in what follows a URL's scheme.
fn end_of_login(rest: &str) -> Option<usize> {
    let authority = rest.split(['/', '?', '#']).next()?;
    // People paste passwords that hold a `/`. What follows the colon is then no port.
    let has_cut_password = authority.rsplit_once(':').is_some_and(|(_, port)| {
        let port = port.split(PUNCTUATION).next().unwrap_or_default();
        port.parse::<u16>().is_err() && !port.ends_with(']')
    });
    authority.rfind('@').or_else(|| rest.find('@').filter(|_| has_cut_password))
}

/// Whether a URL in an option's value may have a password that [`hide_urls`] can't find the end of,
/// because it holds a space, `/`, `?` or `#`.
pub(super) fn has_unclear_login(value: &str) -> bool {
    let Some((_, rest)) = value.split_once(AFTER_SCHEME) else { return false };
    let Some((login, _)) = rest.rsplit_once('@') else { return false };
    login.contains(':')
        && login.contains(|character| ends_url(character) || "/?#".contains(character))
}

/// `text` with each URL's path hidden from its first long part on. A webhook's token is there.
pub(super) fn hide_paths(text: &str) -> String {
    let mut parts = text.split(AFTER_SCHEME);
    let mut shown = String::from(parts.next().unwrap_or_default());
    for part in parts {
        let scheme = shown.rsplit(|character: char| !character.is_ascii_alphanumeric()).next();
        let is_storage = scheme.is_some_and(|scheme| STORAGE_SCHEMES.contains(&scheme));
        let end = part.find(|character| ends_url(character) || "?#".contains(character));
        let (address, after) = part.split_at(end.unwrap_or(part.len()));
        shown += AFTER_SCHEME;
        for (index, segment) in address.split_inclusive('/').enumerate() {
            let is_long = segment.trim_end_matches('/').len() > MAX_SHOWN_SEGMENT_BYTES;
            if index > 0 && is_long && !is_storage {
                shown += HIDDEN;
                break;
            }
            shown += segment;
        }
        shown += after;
    }
    shown
}

/// Hides the `user:password` of addresses that have no scheme, such as `user:password@host:1`.
pub(super) fn hide_logins(text: &str) -> String {
    let hide_login = |address: &str| match address.rsplit_once('@') {
        Some((login, host)) if login.contains(':') && !login.contains('/') => {
            let flag = login.split_inclusive('=').next().filter(|flag| flag.starts_with("--"));
            let flag = flag.filter(|flag| flag.ends_with('=')).unwrap_or_default();
            format!("{flag}{HIDDEN}@{host}")
        }
        _ => address.into(),
    };
    text.split_inclusive([',', ' ']).map(hide_login).collect()
}
