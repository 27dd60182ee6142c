"""The socket to the engine."""

import contextlib
import json
import os
import socket
import struct
import threading
from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]


def encode(message: Json, arrays: Iterable[bytes] = ()) -> bytes:
    """The start of a frame, up to its arrays."""
    text = json.dumps(message, ensure_ascii=False).encode(errors="replace")
    lengths = [len(array) // 4 for array in arrays]
    return struct.pack(f"<{2 + len(lengths)}I", len(text), len(lengths), *lengths) + text


class Link:
    """It takes the socket off standard input, where user code could read it."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.reader = self.socket.makefile("rb")
        self.sending = threading.Lock()

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        if self.reader.readinto(data) != size:
            raise ConnectionError
        return data

    def receive(self) -> tuple[Json, list[bytearray]]:
        json_bytes, count = struct.unpack("<2I", self.read(8))
        lengths = struct.unpack(f"<{count}I", self.read(4 * count))
        request = json.loads(self.read(json_bytes))
        arrays = [self.read(4 * length) for length in lengths]
        for row in request.get("rows", []):
            row["data"] = self.read(row.get("data", 0))
        return request, arrays

    def send(self, message: Json) -> None:
        self.send_parts([encode(message)])

    def send_parts(self, parts: Iterable[Any]) -> None:
        """A failure is left for the reader to notice."""
        with self.sending, contextlib.suppress(OSError):
            for part in filter(None, parts):
                self.socket.sendall(part)
