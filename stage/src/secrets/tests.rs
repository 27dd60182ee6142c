use serde_json::json;

use super::*;

#[test]
fn ordinary_options_stay_readable() {
    let options = [
        ("language", "en"),
        ("task", "translate"),
        ("max_new_tokens", "1000000"),
        ("eos_token_id", "2"),
        ("tokenizer", "openai/whisper-large-v3-turbo"),
        ("author", "Austen"),
        ("keywords", "cat,dog"),
        ("use_auth", "true"),
        ("prompt", "Note: is it 10:30? Write to a@b.org"),
        ("endpoint", "https://[::1]:8000/api/v1"),
        ("language_code", "en"),
        ("args", "--max-tokens 64 --beam 5"),
        ("prompt", "The key point: see https://a.org or write to a@b.org"),
        ("files", "s3://bucket/voices/anna.wav"),
        ("files", "s3://bucket/part-?.tar"),
        ("revision", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"),
        ("weights", "/cache/169d4a4341b33bc18d8881c4b69c2e104e1cc0af/model.bin"),
    ];
    for (name, value) in options {
        assert_eq!(hide_option(name, value), value);
    }
}

#[test]
fn secrets_are_known_by_name_or_by_value() {
    let options = [
        ("api_key", "abc", "***"),
        ("openaiApiKey", "12", "***"),
        ("HF_TOKEN", "123456789", "***"),
        ("password", "1234", "***"),
        ("X-Auth", "abc", "***"),
        ("config", r#"{"rate": 1, "client_secret": "abc"}"#, "***"),
        ("db", "host=a password=b", "***"),
        ("db", "postgres://me:p@ss@host/db", "postgres://***@host/db"),
        ("db", "me:pass@tcp(host)/db", "***@tcp(host)/db"),
        ("url", "https://host/a?sig=abc&b=c", "https://host/a?***"),
        ("url", "https://host/hook/a1b2c3d4e5f6a7b8c9d0e1f2/x", "https://host/***"),
        ("url", "https://host/v1/T0/hunter2abc?a=b", "https://host/v1/T0/***?***"),
        ("db", "postgres://bob:12/hunter2@localhost/db", "***"),
        ("db", "postgres://bob:hunter2 x@localhost/db", "***"),
        ("args", "-v --api-key hunter2abc", "***"),
        ("args", r#"["--password", "abc"]"#, "***"),
        ("access_code", "123456", "***"),
        ("private", "abc", "***"),
        ("account", "hf_abcdefghijklmnopqrstuvwxyz", "***"),
    ];
    for (name, value, shown) in options {
        assert_eq!(hide_option(name, value), shown, "{name}={value}");
    }
}

#[test]
fn a_short_secret_is_hidden_as_a_whole_word() {
    let secrets = Secrets::of_options([("password", "cat"), ("db", "redis://me:zq9Xk@host")]);
    assert_eq!(secrets.hide("'cat' or zq9Xk: no category, cat"), "'***' or ***: no category, ***");
}

#[test]
fn urls_are_found_in_sentences_and_lists() {
    let texts = [
        ("line 2: https://h/a.wav?X-Sig=1: no", "line 2: https://h/a.wav?***: no"),
        ("\"s3://id:a/b@bucket/k\" failed", "\"s3://***@bucket/k\" failed"),
        ("s3://b/k?X-Amz-Signature=1", "s3://b/k?***"),
        ("http://a:b@h:1,http://h:2,http://:c@h:3", "http://***@h:1,http://h:2,http://***@h:3"),
        ("(https://h/#access_token=a).", "(https://h/#***)."),
        ("https://h?to=a@b&next=https://c/d", "https://h?***"),
    ];
    for (text, shown) in texts {
        assert_eq!(hide_urls(text), shown);
    }
}

#[test]
fn a_record_loses_its_secrets_wherever_it_repeats_them() {
    let mut record = json!({
        "command": ["run", "--option", "key=first-key", "--option=auth=Basic second-key",
            "--option", "task=translate", "--cluster=me:pw@host:1"],
        "settings": {"models": [{"options": {"token": "third-key"}, "secret_digests": {}}]},
        "failures": ["401 for first-key, second-key and third-key"],
        "causes": {"bad first-key": 1, "bad third-key": 2},
    });
    hide_in_record(&mut record);
    let expected = json!({
        "command": ["run", "--option", "key=***", "--option=auth=***",
            "--option", "task=translate", "--cluster=***@host:1"],
        "settings": {"models": [{"options": {"token": "***"}}]},
        "failures": ["401 for ***, *** and ***"],
        "causes": {"bad ***": 3},
    });
    assert_eq!(record, expected);
}

/// A job compares its options with stored ones, which may have been hidden already.
#[test]
fn hiding_any_text_twice_changes_nothing_more() {
    let pieces = [
        "http://",
        "s3://",
        "://",
        ":",
        "@",
        "/",
        "?",
        "#",
        "=",
        ",",
        " ",
        "é",
        "a",
        "80",
        "key",
        "\"",
        "--x=",
        "a1b2c3d4e5f6a7b8c9d0e1f2",
    ];
    let mut state = 1_u64;
    let mut next_piece = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        pieces[(state >> 33) as usize % pieces.len()]
    };
    for round in 0..20_000 {
        let text: String = (0..round % 12).map(|_| next_piece()).collect();
        let shown = hide_option("setting", &text);
        assert_eq!(hide_option("setting", &shown), shown, "{text}");
    }
}
