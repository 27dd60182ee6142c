//! Shared settings reach every model, and a model's own reach it alone.

use serde_json::json;

use super::*;
use crate::keys::Keys;
use crate::keys::tests::{keywords, typed};

const CHAIN: &str = "--model python:voices:Speaker --model openai/whisper-tiny";

fn chain(keys: &Keys) -> Result<Chain> {
    keys.read::<ModelFlags>()?.chain_or("whisper", |spec| spec.batch_size = Some(4))
}

#[test]
fn a_models_own_settings_win_over_the_shared_ones_in_flags_and_in_dicts() {
    let flags = typed::<ModelFlags>(&format!(
        "--for Speaker device=cuda:1 --for 0 workers=0,b:1 --for 0 option=pitch=2 {CHAIN} \
         --for whisper-tiny batch-size=64 --for 1 workers=client --for 1 timestamps=false \
         --for 1 weights=real --timestamps --weights random --option pitch=1"
    ));
    let found = chain(&flags).unwrap();
    let [speaker, whisper] = &found.specs[..] else { panic!("{found:?}") };
    assert_eq!(found.sites, [Site::Workers(vec!["0".into(), "b:1".into()]), Site::Client]);
    assert_eq!([speaker.device, whisper.device], [Device::Cuda(Some(1)), Device::Auto]);
    assert_eq!([speaker.batch_size, whisper.batch_size], [Some(4), Some(64)]);
    assert_eq!([speaker.random_weights, whisper.random_weights], [true, false]);
    assert_eq!(json!(speaker.options), json!({"pitch": "2", "timestamps": "true"}));
    assert_eq!(json!(whisper.options), json!({"pitch": "1"}));

    let dicts = keywords::<ModelFlags>(json!({
        "model": [
            {"model": speaker.name, "device": "cuda:1", "workers": [0, "b:1"], "option": {"pitch": 2}},
            {"model": whisper.name, "batch_size": 64, "workers": "client", "timestamps": false, "weights": "real"},
        ],
        "timestamps": true, "weights": "random", "option": {"pitch": 1.0},
    }));
    let dicts = dicts.unwrap();
    let recorded = shlex::try_join(crate::words_of(&dicts).iter().map(String::as_str)).unwrap();
    for keys in [dicts, typed::<ModelFlags>(&recorded)] {
        let same = chain(&keys).unwrap();
        assert_eq!(same.specs, found.specs);
        assert_eq!(same.sites, found.sites);
    }
}

#[test]
fn named_options_have_the_text_that_jobs_store() {
    let flags =
        "--max-new 7 --seconds 0.30 --fps 24.0 --top-k 0 --language de --option language=fr";
    let found = chain(&typed::<ModelFlags>(flags)).unwrap();
    let expected = json!({"max_new_tokens": "7", "seconds": "0.3", "fps": "24", "top_k": "0", "language": "de"});
    assert_eq!(json!(found.specs[0].options), expected);
}

#[test]
fn a_wrong_model_key_or_value_is_named() {
    let cases = [
        ("--for 2 device=cpu", "--for 2: the chain has no such model; 0 is python:voices:Speaker"),
        ("--for tiny device=cpu", "no such model"),
        ("--model a/whisper-tiny --for whisper-tiny device=cpu", "give a number"),
        ("--for 0 device", "expected KEY=VALUE"),
        ("--for 0 devise=cpu", "did you mean \"device\""),
        ("--for 0 seed=1", "\"seed\" is no setting"),
        ("--for 0 replicas=0", "replicas: expected a whole number from 1 to 64"),
        ("--for 0 workers=client,1", "`client` alone"),
    ];
    for (flags, cause) in cases {
        let error = chain(&typed::<ModelFlags>(&format!("{CHAIN} {flags}"))).unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{flags}: {error:#}");
    }
}
