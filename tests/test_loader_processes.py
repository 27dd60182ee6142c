"""The Python loader beside threads, forks, signals, DataLoaders and other ranks."""

import gc
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from pipeline import Loader
from torch.utils.data import DataLoader

from support import ROOT, environment, finish, wait_until, write_csv


def python(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(), text=True, **pipes, **options)


def script(text, *arguments):
    return python("-c", textwrap.dedent(text), *arguments)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    return python("-m", "torch.distributed.run", "--nproc-per-node", 2, *address, *arguments)


def our_threads():
    def name(task):
        try:
            return (task / "comm").read_text()
        except OSError:
            return ""

    names = map(name, Path("/proc/self/task").iterdir())
    return [it for it in names if it.startswith(("decode-", "pipeline"))]


@pytest.fixture
def many(corpus):
    corpus.mend()
    return write_csv(corpus.folder / "many.csv", corpus.records * 50)


@pytest.mark.alone
def test_leaving_a_loop_frees_its_threads(many):
    gc.collect()  # Other tests' loaders.
    loader = Loader(many, batch_size=4)
    for _ in loader:
        assert our_threads()
        break
    wait_until(lambda: not our_threads(), 10)

    with Loader(many, eager=True, where="speaker = 's1'") as eager:
        next(iter(eager))
        (many.parent / "clips").rename(many.parent / "moved")
        assert sum(len(batch["ids"]) for batch in eager) == 500
    wait_until(lambda: not our_threads(), 10)


def test_a_loop_that_another_has_overtaken_says_so(many):
    loader = Loader(many)
    first, second = iter(loader), iter(loader)
    next(first), next(second)
    with pytest.raises(RuntimeError, match="within a loop"):
        next(first)
    assert len(list(second)) == len(loader) - 1


def test_it_works_in_a_dataloader_and_says_why_not_in_its_workers(corpus):
    corpus.mend()
    loader = Loader(corpus.manifest, shuffle=True)
    copy = pickle.loads(pickle.dumps(loader))
    wrapped = DataLoader(loader, batch_size=None)
    assert len(wrapped) == 2
    for _ in range(2):
        assert [it["ids"] for it in wrapped] == [it["ids"] for it in copy]
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(DataLoader(loader, batch_size=None, num_workers=1, timeout=60))


@pytest.mark.parametrize("placement", [{}, {"workers": 1}])
def test_a_fork_in_mid_epoch_hangs_neither_side(many, placement):
    forks = """
        import json, os, sys
        import pipeline

        loader = pipeline.Loader(sys.argv[1], batch_size=100, **json.loads(sys.argv[2]))
        parent, rows = os.getpid(), 0
        for index, batch in enumerate(loader):
            rows += len(batch["ids"])
            if os.getpid() == parent and index % 4 == 3:
                if child := os.fork():
                    assert os.waitpid(child, 0)[1] == 0
                elif index != 15:
                    pipeline.fbank(os.path.dirname(sys.argv[1]) + "/clips/01.flac")
                    sys.exit()
        print(rows)
    """
    assert finish(script(forks, many, json.dumps(placement)))[0].split() == ["2000", "2000"]


def test_ctrl_c_ends_a_wait_while_other_threads_run(corpus):
    # A server that never answers keeps the loader waiting.
    waits = """
        import os, socket, sys, threading
        import pipeline

        server = socket.create_server(("127.0.0.1", 0))
        held = []
        def accept():
            held.append(server.accept())
            print("waiting", flush=True)
        threading.Thread(target=accept, daemon=True).start()
        os.environ.update(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b")
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.getsockname()[1]}"
        try:
            list(pipeline.Loader(sys.argv[1]))
        except KeyboardInterrupt:
            print("interrupted")
    """
    process = script(waits, write_csv(corpus.folder / "s3.csv", [{"path": "s3://bucket/a.wav"}]))
    assert process.stdout.readline() == "waiting\n", process.stderr.read()
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == "interrupted\n"


def test_two_ranks_on_gloo_take_every_step_together(corpus, tmp_path):
    for row in range(4, 16):
        (corpus.folder / corpus.records[row]["path"]).write_text("")
    trains = """
        import json, sys
        import pipeline, torch, torch.distributed as distributed

        distributed.init_process_group("gloo")
        epochs = []
        for options in ({"batch_size": 4}, {"max_seconds": 4, "shuffle": True}):
            loader = pipeline.Loader(sys.argv[1], format="torch", on_error="skip", **options)
            for _ in range(2):
                steps = []
                for batch in loader:
                    steps.append([None, None])
                    distributed.all_gather_object(steps[-1], (loader.epoch, batch["ids"]))
                epochs.append(steps)
        if distributed.get_rank() == 0:
            print(json.dumps(epochs))
        distributed.destroy_process_group()
    """
    (tmp_path / "trains.py").write_text(textwrap.dedent(trains))
    epochs = json.loads(finish(torchrun(tmp_path / "trains.py", corpus.manifest))[0])
    good = [f"{row:03}" for row in range(40) if row not in (*range(4, 16), 21)]
    assert len(epochs) == 4 and epochs[2] != epochs[3]
    for steps in epochs:
        assert all(first[0] == second[0] and first[1] and second[1] for first, second in steps)
        assert sorted(id for step in steps for _, ids in step for id in ids) == good


def test_the_example_classifiers_loss_falls():
    printed = finish(python(ROOT / "examples/train_classifier.py", cwd=os.sep))[0]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 6 and losses[-1] < losses[0] / 4
