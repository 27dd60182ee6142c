"""A loopback proxy that makes an S3 server slow or unreliable.

python s3_proxy.py UPSTREAM_PORT [--latency S] [--fault-rate P] prints its own port, then a line
for each fault that it injects.
"""

import argparse
import asyncio
import random
from typing import cast

SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
FAULTS = ("503", "drop_request", "drop_reply", "cut_reply")


class Upstream(asyncio.Protocol):
    def __init__(self, client: "Client") -> None:
        self.client = client

    def data_received(self, data: bytes) -> None:
        self.client.reply(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.client.transport.close()


class Client(asyncio.Protocol):
    """One connection. A request starts with the first bytes after a reply."""

    def __init__(self, options: argparse.Namespace, dice: random.Random) -> None:
        self.options, self.dice = options, dice
        self.upstream: asyncio.Transport | None = None
        self.held: list[bytes] | None = None
        self.is_between_requests = True
        self.fault: str | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self.upstream:
            self.upstream.close()

    def data_received(self, data: bytes) -> None:
        if self.is_between_requests:
            self.is_between_requests, self.held = False, []
            is_faulty = self.dice.random() < self.options.fault_rate
            self.fault = self.dice.choice(FAULTS) if is_faulty else None
            self.forwarding = asyncio.ensure_future(self.forward())
        if self.held is not None:
            self.held.append(data)
        elif self.upstream:
            self.upstream.write(data)

    async def forward(self) -> None:
        await asyncio.sleep(self.options.latency)
        if self.fault:
            print(self.fault, flush=True)
        if self.fault in ("503", "drop_request"):
            self.transport.write(SLOW_DOWN if self.fault == "503" else b"")
            self.transport.close()
            return
        if not self.upstream:
            self.upstream, _ = await asyncio.get_running_loop().create_connection(
                lambda: Upstream(self), "127.0.0.1", self.options.upstream
            )
        self.upstream.write(b"".join(self.held or []))
        self.held = None

    def reply(self, data: bytes) -> None:
        self.is_between_requests = True
        if self.fault == "drop_reply":
            self.transport.abort()
        elif self.fault == "cut_reply":
            self.transport.write(data[:-1])
            self.transport.close()
        else:
            self.transport.write(data)


async def serve(options: argparse.Namespace) -> None:
    dice = random.Random(0)
    server = await asyncio.get_running_loop().create_server(
        lambda: Client(options, dice), "127.0.0.1", 0, backlog=1024
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=int)
    parser.add_argument("--latency", type=float, default=0.0, help="seconds added to each request")
    parser.add_argument("--fault-rate", type=float, default=0.0)
    asyncio.run(serve(parser.parse_args()))
