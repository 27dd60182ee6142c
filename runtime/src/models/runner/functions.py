"""Answers the engine's blocks for a function, and sorts its exceptions by who is to handle them."""

import time
from collections.abc import Callable

from .batch_functions import BatchFunction
from .blocks import Answer, Block
from .calls import Caller
from .faults import describe, locations, may_be_blameless, message_of
from .link import Json, encode
from .row_functions import RowFunction
from .sent_code import Built


class BlockCaller:
    def __init__(self, caller: Caller, built: Built, role: str) -> None:
        self.caller = caller
        self.info = built.info
        self.is_declared = "outputs" in built.settings
        self.answer: Callable[[Block], Answer]
        if role == "map_batches":
            self.answer = BatchFunction(built.call, built.settings).answer
        else:
            self.answer = RowFunction(built.call, role, built.settings).answer

    def call(self, sent: Json, audio: bytearray) -> None:
        key = sent["key"]
        if key not in self.caller.unfinished:
            return
        start = time.monotonic()
        try:
            block = Block(sent, audio, self.info, is_declared=self.is_declared)
            answer = self.answer(block)
            fields = self.fields_of(answer, block)
        except BaseException as error:
            self.caller.report(error, [key], is_fatal="CUDA error" in message_of(error))
            return
        fields["values"]["seconds"] = time.monotonic() - start
        data = answer.counts.tobytes() + answer.data
        fields.update(key=key, is_last=True, data_bytes=len(data))
        head = encode({"type": "chunks", "chunks": [fields]}, [b""])
        self.caller.unfinished.discard(key)
        self.caller.link.send_parts([head + data])

    def cause_of(self, error: BaseException, block: Block) -> str:
        cause = describe(error, self.caller.own_files)
        wanted_audio = not block.heard and cause.startswith("KeyError: 'audio'")
        return f'{cause}; takes="waveform" gives it the audio' if wanted_audio else cause

    def fields_of(self, answer: Answer, block: Block) -> Json:
        """A row that may be blameless is sent again alone, for the engine's recovery to judge."""
        doubted = {at for at, error in answer.errors.items() if may_be_blameless(error)}
        if doubted and len(answer.errors) == len(answer.counts):
            # An answer would count as a sign that there is no outage.
            raise answer.errors[min(doubted)]
        causes = {}
        origins = set()
        for at, error in answer.errors.items():
            causes[at] = None if at in doubted else self.cause_of(error, block)
            origin = (type(error), *locations(error))
            if origin not in origins:
                origins.add(origin)
                self.caller.send_traceback(error)
        values = {
            "rows": len(answer.counts),
            "errors": [*causes.items()],
            "is_arrow": answer.is_arrow,
        }
        return {"values": values, "error": causes.get(0) if block.size == 1 else None}
