"""Seeded texts that try the normalizers and the error counts, and the oracle's normalizers."""

import functools
import json
import random
import re

from checkpoints import whisper_tiny

PROSE = """
    the cat Sat on a mat HOUSE ninth half and colour Organised theatre grey travelling promise
    won't Can't let's ain't y'all wanna gotta gonna i'ma imma woulda coulda shoulda ma'am
    Mr Mrs. St. dr prof capt gov ald gen sen rep pres rev hon asst assoc lt col jr sr esq
    she'd he's been gone done got isn't we're I'll they've I'm it’s 's 'd 't um uh hmm mm mhm mmm
    café cafe\u0301 um\u0301 m\u0301m Œuvre straße Łódź Þór İyi ΟΔΟΣ ﬁne ™ ½ ² 雨 नमस्ते a_b
"""
AMOUNTS = """
    0 1 2 5 7 07 10 20 100 1000 1,000 1,2,3 1.0 1.5 0.05 2.50 .5 3. 1s 2nd 3rd 10th 1960s
    4x mp3 ٣ ٣.٥ １２
    $1 $5 $0.07 $0 £20 €3.5 ¢7 ¢25 50% -4 +4 s nd th 123456789012345678901234567890123456789012
"""
COMMON_NUMBERS = "one two five twenty hundred thousand million oh point and dollars cents double"
SYMBOLS = [*".,!?-'%$¢€£()[]<>\t\n\x1f\xa0", "...", ", ", ". ", " '", "()", "", ""]


@functools.cache
def spellings():
    return json.loads((whisper_tiny() / "normalizer.json").read_text())


@functools.cache
def oracles():
    from transformers.models.whisper import english_normalizer as theirs

    english = theirs.EnglishTextNormalizer(spellings())
    return {"english": english, "basic": theirs.BasicTextNormalizer()}


def awkward_texts(count, seed=0):
    """Runs of number words, amounts, contractions and symbols, in any order."""
    chance = random.Random(seed)
    numbers = sorted(oracles()["english"].standardize_numbers.words)
    common = [*COMMON_NUMBERS.split(), "and a half", "per cent"]
    pools = [PROSE.split(), AMOUNTS.split(), numbers, common]
    for _ in range(count):
        weights = [chance.random() ** 3 for _ in pools]
        share_of_symbols = chance.choice([0, 0.1, 0.6])
        text = ""
        for pool in chance.choices(pools, weights, k=chance.randrange(14)):
            has_symbols = chance.random() < share_of_symbols
            gap = "".join(chance.choices(SYMBOLS, k=2)) if has_symbols else " "
            # Two words that ran together could be a British spelling that only our rules know.
            text += chance.choice(pool) + (gap if re.search(r"[^\[\]<>()]", gap) else gap + " ")
        yield text[: -1 if chance.random() < 0.5 else None]


def misheard(chance, length, vocabulary, error_rate):
    """A reference of so many words, and a hypothesis that has lost, changed and gained some."""
    words = [f"{'abcde'[number % 5]}{number // 5 or ''}" for number in range(vocabulary)]
    reference = chance.choices(words, k=length)
    hypothesis = []
    for word in reference:
        is_wrong = chance.random() < error_rate
        hypothesis += chance.choices(words, k=chance.randrange(3)) if is_wrong else [word]
    if chance.random() < 0.3:
        start = chance.randrange(length + 1)
        hypothesis[start : start + length // 8] = [words[0]] * chance.randrange(length // 4 + 2)
    return " ".join(reference), " ".join(hypothesis)
