"""What users rely on, held to tests/snapshots: flags, JSON keys, headings and Python's names."""

import inspect
import json
import re

import pytest

from pinning import SNAPSHOTS, check
from support import pipeline, run, stage, start

ENV = {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "1000"}
ONCE = ["--trials", 1]
SPEAKER = stage("Speaker", frames=3)
MEASUREMENTS = {
    "lazy": ["bench", "--lazy", "train.csv", "--trials", 2, "--disk-dir", ".", "--workers", 1],
    "placement": ["bench", "placement", "train.csv", *stage("Measure"), "--n-samples", 10, *ONCE]
    + ["--epochs", 1, "--batch-size", 4, "--modes", "model_only,lazy_local,eager_local,lazy_feed"],
    "concurrency": ["bench", "concurrency", *stage("Noise"), *ONCE]
    + ["--modes", "serial,batch", "--batch-size", 4],
    "rtf": ["bench", "rtf", *SPEAKER, "--modes", "plain,fast"],
    "streaming": ["bench", "streaming", *SPEAKER, "--batch-sizes", "1,2", *ONCE],
    "throughput": ["bench", "throughput", *stage("Painter"), "--batch-size", 2],
    "tune": ["tune", "train.csv", "-o", "out", *stage("Measure"), "--budget", "1s"]
    + ["--price-per-hour", 1, "--step-time", "1s", "--network-limit", "1Gbit"],
}
# The keys of these objects are data, such as a worker's address.
MAPS = {"causes", "code[]", "gpus", "options", "secret_digests", "workers"}
TYPES = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "list",
    dict: "object",
}


@pytest.fixture
def pin(request):
    adds = request.config.getoption("--update-snapshots")
    return lambda name, found, **how: check(SNAPSHOTS / f"{name}.txt", found, adds=adds, **how)


def flags(command):
    """From the help of a command and of those under it."""
    text = pipeline(*command[1:], "--help", env=ENV)[0]
    name = " ".join(command)
    found = {name: "command"}
    entries = re.findall(r"^ {2,6}([-<\[].*(?:\n(?: {8}.*)?$)*)", text, re.MULTILINE)
    for entry in entries:
        form = re.split(r"\n|  ", entry)[0]
        short, flag, value = re.fullmatch(
            r"(?:(-\w), )?([^ =\[.]+|\[\w+\])[ .]*(.*)", form
        ).groups()
        aliases = "".join(re.findall(r"\[alias(?:es)?: (.*?)\]", entry)).split(", ")
        for word in filter(None, [flag, short, *aliases]):
            found[f"{name} {word}"] = value or "no value"
        choices = "".join(re.findall(r"\[possible values: (.*?)\]", entry)).split(", ")
        choices += re.findall(r"^ +- ([\w-]+)(?::|$)", entry, re.MULTILINE)
        found |= {f"{name} {flag}={choice}": "choice" for choice in choices if choice}
    listing = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for inner in re.findall(r"^  (?!help)(\S+)", listing, re.MULTILINE):
        found |= flags([*command, inner])
    return found


def is_accepted(name):
    """The help may leave out a flag that does not apply, as long as old commands still parse."""
    *command, word = name.split()
    if not word.startswith("-"):
        return False
    # The flag may take the first --help as its value.
    complaint = start(*command[1:], word, "--help", "--help").communicate()[1]
    return not re.search("unexpected argument|unrecognized|invalid value '(?!--help)", complaint)


@pytest.mark.quick
def test_flags(pin):
    pin("flags", flags(["pipeline"]), still_works=is_accepted)


def test_a_flag_or_a_choice_that_is_gone_is_not_accepted():
    assert all(map(is_accepted, ["pipeline run --format", "pipeline run --format=nemo"]))
    assert not any(map(is_accepted, ["pipeline run --formta", "pipeline run --format=zip"]))


def keys(*values):
    """The type at each path in these JSON values."""
    types = {}

    def visit(path, value):
        types.setdefault(path, set()).update([] if value is None else [TYPES[type(value)]])
        if isinstance(value, list):
            # A list of warnings, say, is empty in one run and not in the next.
            for item in value or [None]:
                visit(f"{path}[]", item)
        elif isinstance(value, dict):
            is_map = path.rpartition(".")[2] in MAPS
            for key, item in value.items():
                visit(f"{path}.{'*' if is_map else key}", item)

    for value in values:
        visit("", value)
    return {path: " or ".join(sorted(kinds)) or "null" for path, kinds in types.items() if path}


def printed_headings(text):
    """A paragraph's first line with cells heads a table. SGLang's has a label on each line."""
    found = re.findall(r"^([A-Z][^:\n]*):  ", text, re.MULTILINE)
    for paragraph in text.split("\n\n"):
        lines = (re.split(r"  +", line.strip()) for line in paragraph.splitlines())
        found += next((cells for cells in lines if len(cells) > 2), [])
    return found


def declared_headings(record):
    """A table leaves out the columns that are empty in this run, but its record names them all."""
    tables = [record["description"], *record["description"].get("tables", [])]
    return [column["heading"] for table in tables for column in table["columns"]]


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_records_and_tables(pin, corpus, name):
    command = MEASUREMENTS[name]
    record = json.loads(pipeline(*command, "--json", cwd=corpus.folder, env=ENV)[0])
    pin(f"record-{name}", keys(record))
    printed = printed_headings(pipeline(*command, cwd=corpus.folder, env=ENV)[0])
    assert len(printed) > 5
    pin(f"table-{name}", dict.fromkeys(printed + declared_headings(record), "heading"))


@pytest.mark.quick
def test_a_jobs_own_files(pin, corpus, tmp_path):
    chain = [*stage("Mimic"), *stage("Measure"), "--voice", corpus.folder / "clips/00.wav"]
    jobs = {
        "plain": [],
        "spans": ["--segment=1", "--where=duration > 0.6", "--features=mfcc", "--max-length=50"],
        "tars": ["--format=webdataset", "--audio-format=flac", "--workers=1"],
        "columns": ["--embed-media", "--id-column=id", "--text-column=text", "--encoding=utf-8"],
        "chain": chain,
        "sql": ["--step=where speaker = 's1'", "--step=set loud = upper(text)"],
        "options": stage("Shout", suffix="!"),
    }
    for name, job_flags in jobs.items():
        run(corpus.manifest, tmp_path / name, *job_flags)
    for snapshot, file in {"job": "__job/job.json", "summary": "_summary.json"}.items():
        pin(snapshot, keys(*(json.loads((tmp_path / name / file).read_text()) for name in jobs)))


def members(name, value):
    found = {}
    if inspect.isclass(value):
        found[name] = f"class({', '.join(base.__name__ for base in value.__bases__)})"
        inner = dict.fromkeys(inspect.get_annotations(value)) | dict(vars(value))
        for key, member in inner.items():
            if not key.startswith("_") or key.startswith("__") and inspect.isfunction(member):
                found |= members(f"{name}.{key}", member)
    elif inspect.isfunction(value):
        found[name] = "function"
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            kind = parameter.kind.description
            kind += f" at {place}" if kind.startswith("positional") else ""
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            found[f"{name}({parameter.name})"] = kind + default
        found.pop(f"{name}(self)", None)
    else:
        found[name] = "attribute"
    return found


@pytest.mark.quick
def test_python(pin):
    import pipeline as package

    found = {}
    for name in [*package.__all__, "__version__"]:
        found |= members(name, getattr(package, name))
    pin("python", found)


@pytest.mark.parametrize(
    ("found", "adds", "fault"),
    [
        ({"a": "text", "b": "text"}, False, "new b"),
        ({"b": "text"}, True, "lost a"),
        ({"a": "list"}, True, "changed a"),
    ],
)
def test_a_difference_fails_and_an_update_keeps_every_line(tmp_path, found, adds, fault):
    (file := tmp_path / "names.txt").write_text("a: text\n")
    with pytest.raises(pytest.fail.Exception, match=fault):
        check(file, found, adds=adds)
    assert file.read_text().startswith("a: text\n")
