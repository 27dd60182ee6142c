"""Wan beside diffusers, both through `pipeline bench throughput`, with their files written.

    serial    32x32x1, one request at a time
    batched   32x32x1, in batches
    video     512x512x13, one request at a time

diffusers runs as a Python stage, under $PIPELINE_PYTHON or else this interpreter. Flags that this
script doesn't know go to `pipeline`, for both.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import parser_for

ROOT = Path(__file__).resolve().parent.parent
DIFFUSERS = f"python:{ROOT}/examples/diffusers_wan.py:Wan"
ROWS = ["serial", "batched", "video"]
PEERS = ["pipeline", "diffusers"]
STAGES = ["text", "denoise", "decode", "encode", "write"]
HEADINGS = ["size", "batch", "peer", "requests", "req/s", "s/req", "latency s"]
HEADINGS += [*(f"{stage} ms" for stage in STAGES), "peak GB", "load s"]


@dataclass
class Case:
    size: tuple[int, int, int]
    batch: int
    requests: int
    peer: str


def cases(options: argparse.Namespace) -> Iterator[Case]:
    for row in options.rows:
        for peer in options.peers:
            is_ours = peer == "pipeline"
            count = options.requests if is_ours else options.peer_requests
            if row == "batched":
                for batch in options.batch_sizes if is_ours else options.peer_batch_sizes:
                    batches = options.batches if is_ours else options.peer_batches
                    yield Case((32, 32, 1), batch, batch * batches, peer)
            else:
                yield Case((32, 32, 1) if row == "serial" else (512, 512, 13), 1, count, peer)


def measure(case: Case, options: argparse.Namespace, flags: list[str]) -> dict[str, Any] | None:
    """Its record. With none, `pipeline` has said what went wrong."""
    command = [str(options.build / "pipeline"), "bench", "throughput", "--json", "--disable-tqdm"]
    if case.peer == "pipeline":
        command += ["--model", options.model]
    else:
        command += ["--model", DIFFUSERS, "--dtype", options.peer_dtype]
        command += ["--option", f"checkpoint={options.model}"] if options.model != "wan" else []
    for name, value in zip(["--width", "--height", "--num-frames"], case.size, strict=True):
        command += [name, str(value)]
    command += ["--batch-size", str(case.batch), "--num-prompts", str(case.requests)]
    command += ["--weights", options.weights, *flags]
    environment = {"PIPELINE_PYTHON": sys.executable} | os.environ
    printed = subprocess.run(command, stdout=subprocess.PIPE, env=environment).stdout
    return dict(json.loads(printed)) if printed else None


def cells(case: Case, outcome: dict[str, Any]) -> list[str]:
    names = ["x".join(map(str, case.size)), str(case.batch), case.peer]
    if outcome["status"] != "ok":
        return [*names, outcome["status"]]
    results = outcome["report"]["results"]
    stages = [results["stage_mean_seconds"][stage] for stage in STAGES]
    return [
        *names,
        f"{results['successful_requests']}/{results['num_requests']}",
        f"{results['requests_per_second']:.2f}",
        f"{results['latency_per_request_seconds']:.4f}",
        f"{results['request_latency_median_seconds']:.4f}",
        *("" if seconds is None else f"{seconds * 1e3:.1f}" for seconds in stages),
        f"{results['peak_memory_mb'] * 2**20 / 1e9:.1f}",
        f"{outcome['load_s']:.0f}",
    ]


def show(row: list[str]) -> None:
    """At once, so that a run which is cut short has still said something."""
    print("".join(f"{cell:>11}" for cell in row), flush=True)


def main() -> None:
    parser = parser_for(__doc__, needs_cache=False)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--model", default="wan", help="or a hub id or a folder, for both")
    add("--weights", choices=["real", "random"], default="random")
    add("--requests", type=int, default=10, help="in a serial row")
    add("--batch-sizes", type=int, nargs="+", default=[64])
    add("--batches", type=int, default=4, help="in a batched row")
    add("--peer-requests", type=int, default=3)
    add("--peer-batch-sizes", type=int, nargs="+", default=[16])
    add("--peer-batches", type=int, default=1)
    add("--peer-dtype", default="bf16", help="f32 is faster on a CPU")
    add("--records", type=Path, help="append each run's JSON record to this file")
    options, flags = parser.parse_known_args()

    show(HEADINGS)
    hardware, has_failures = set(), False
    for case in cases(options):
        record = measure(case, options, flags)
        outcome: dict[str, Any] = record["results"][0] if record else {"status": "error"}
        has_failures |= outcome["status"] != "ok" or outcome["errors"] > 0
        show(cells(case, outcome))
        if record:
            gpus = [gpu["name"] for host in record["gpus"].values() for gpu in host]
            hardware.add(", ".join([record["machine"]["cpu"], *gpus]))
        if record and options.records:
            with options.records.open("a") as file:
                print(json.dumps(record), file=file)
    print(f"With {options.weights} weights, on {'; '.join(hardware) or 'nothing'}.")
    print(
        "s/req is the wall time over the requests, and latency runs from arrival to file written."
    )
    sys.exit(has_failures)


if __name__ == "__main__":
    main()
