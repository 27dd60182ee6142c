"""Plain English to synthesise, and espeak-ng's voices for it."""

import random

PHRASES = [
    "the pilot,a farmer,my neighbour,the old doctor,our teacher,a young singer,the driver,"
    "her brother",
    "carried,painted,found,measured,repaired,borrowed,counted,opened,followed,described",
    "seven green boxes,a wooden bridge,the broken clock,twelve silver coins,a heavy basket,"
    "the yellow map",
    "near the river,before sunrise,in the kitchen,after the storm,behind the station,"
    "on a quiet street",
]
VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb+f2", "en-us+m3", "en-gb-scotland"]


def words(rng: random.Random, count: int) -> list[str]:
    """Whole sentences, with `count` words at least."""
    drawn: list[str] = []
    while len(drawn) < count:
        drawn += [*" ".join(rng.choice(part.split(",")) for part in PHRASES).split(), "and"]
    return drawn
