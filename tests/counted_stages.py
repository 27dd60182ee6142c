"""Stages whose counts a test can work out from its rows."""

import time
from pathlib import Path


class Words:
    """A row for each word. It fails on `!`."""

    takes = "text"
    makes_rows = True
    outputs = {"word": str}

    def __call__(self, rows):
        return [self.cut(row["text"]) for row in rows]

    def cut(self, text):
        if text == "!":
            return ValueError("no words")
        return [{"word": word} for word in text.split() if word != "-"]


class Spell:
    """It fails on the word `bad` for as long as the file `broken` is there."""

    takes = "text"
    outputs = {"letters": int}

    def __init__(self, broken="", pause=0.0):
        self.broken, self.pause = broken, pause

    def __call__(self, rows):
        time.sleep(self.pause * len(rows))
        is_broken = self.broken and Path(self.broken).exists()
        return [
            ValueError("a bad word")
            if is_broken and row["word"] == "bad"
            else {"letters": len(row["word"])}
            for row in rows
        ]
