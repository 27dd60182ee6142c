"""The normalizers against Whisper's, as transformers has them."""

import json
import unicodedata

import pipeline
import pyarrow as pa
import pytest

from checkpoints import whisper_tiny
from transcripts import awkward_texts, oracles, spellings

# What we give where the table has a slip. Its "edoema" and "tranquilly" are no British spellings.
SLIPS = {
    "archaeology": "archeology",
    "edoema": "edoema",
    "pummelled": "pummeled",
    "pummelling": "pummeling",
    "snowploughs": "snowplows",
    "tranquilly": "tranquilly",
}


def differences(texts, name="english"):
    ours = {text: pipeline.normalize_text(text, name) for text in texts}
    return {text: got for text, got in ours.items() if got != oracles()[name](text).strip()}


@pytest.mark.parametrize("name", ["english", "basic"])
def test_generated_text_comes_out_as_whispers_in_python_and_sql(name):
    texts = list(awkward_texts(5000))
    assert differences(texts, name) == {}
    query = f"SELECT normalize_text(text, '{name}') AS tidy FROM some"
    found = pipeline.sql(query, tables={"some": pa.table({"text": texts[:300]})})
    assert found["tidy"].to_pylist() == [oracles()[name](text).strip() for text in texts[:300]]


@pytest.mark.parametrize("name", ["english", "basic"])
def test_characters_have_the_same_classes(name):
    blocks = [range(0x3100), range(0xFB00, 0x10000), range(0x1D7C0, 0x1D800)]
    characters = [chr(code) for block in blocks for code in block]
    known = [c for c in characters if unicodedata.category(c) != "Cn"]
    assert differences([f"a{c}um 1{c} {c}'s" for c in known[:800] + known[800::3]], name) == {}


def test_the_rules_give_whispers_table_but_for_its_slips():
    assert len(spellings()) == 1740
    assert differences([*spellings(), *spellings().values()]) == SLIPS


def test_the_rules_leave_common_words_alone():
    tokens = json.loads((whisper_tiny() / "vocab.json").read_text())
    words = {token[1:].lower() for token in tokens if token.startswith("Ġ")}
    words = {word for word in words if word.isascii() and word.isalpha()}
    words |= {"axes", "chancellor", "gassed", "tortoise", "turquoise", "trellises", "franchised"}
    assert len(words) > 20_000
    # Two of these are starts of British words, and the third is French.
    assert differences(words).keys() == {"aesthet", "sulph", "utiliser"}
    assert pipeline.normalize_text("optimisation fuelled", "english") == "optimization fueled"
