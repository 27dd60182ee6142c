"""Makes a step of a function or a class from the caller's own script."""

import base64
import functools
import inspect
import platform
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, get_args

from ._annotations import is_typed_dict, resolved, returned_by
from ._results import BatchFormat

BATCH_FORMATS = get_args(BatchFormat)
# These go to the function's process with its code. The other keywords are the engine's.
SENT_KEYWORDS = (
    *("takes", "outputs", "sample_rate", "feature_dim"),
    *("batch_format", "init_args", "init_kwargs"),
)


class FunctionSettings(TypedDict, total=False):
    """The keywords of `map`, `flat_map`, `filter` and `map_batches`."""

    takes: str | None
    outputs: Any
    sample_rate: int | None
    feature_dim: int | None
    batch_format: BatchFormat | None
    init_args: Iterable[Any] | None
    init_kwargs: dict[str, Any] | None
    batch_size: int | None
    replicas: int | None
    streams: int | None
    device: str | None
    workers: Iterable[int | str] | int | str | None
    dtype: str | None
    option: Mapping[str, object] | None
    model_timeout: float | str | None


def step_of(fn: Callable[..., Any], kind: str, keywords: Mapping[str, Any]) -> dict[str, object]:
    """The table of a model's step, whose `code` holds `fn` with the values that it captures now.

    `kind` is the name of the method of `Flow` that was given `fn`.
    """
    # This keeps cloudpickle out of programs that send no code.
    from ._pickling import pickled

    known = FunctionSettings.__annotations__
    if kind != "infer" and (unknown := keywords.keys() - known):
        raise TypeError(f"{kind}() has no keyword {min(unknown)!r}; it has {', '.join(known)}")
    name = name_of(fn)
    code = pickled(name, fn, sent_settings(fn, kind, keywords))
    table: dict[str, object] = {"model": f"python:{name}"}
    if kind != "infer" and not names_a_device(fn):
        table["device"] = "cpu"
    table |= {
        key: value
        for key, value in keywords.items()
        if value is not None and key not in SENT_KEYWORDS
    }
    table["code"] = {
        "role": kind,
        "digest": code.digest,
        "python": f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}",
        "interpreter": sys.executable,
        "is_elastic": kind != "infer" and is_plain_function(fn),
        "contents": {"pickle": base64.b64encode(code.data).decode(), "texts": code.texts},
    }
    return table


def sent_settings(fn: object, kind: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: keywords.get(name) for name in SENT_KEYWORDS}
    if settings["outputs"] is None and is_typed_dict(own := getattr(fn, "outputs", None)):
        settings["outputs"] = own
    settings["outputs"] = resolved(settings["outputs"])
    check(fn, kind, settings)
    settings["init_args"] = tuple(settings["init_args"] or ()) or None
    if settings["outputs"] is None and kind in ("map", "flat_map", "infer"):
        settings["returned"] = returned_by(unwrapped(fn))
    given = {name: value for name, value in settings.items() if value is not None}
    # To a stage, `takes=None` says that it needs neither audio nor text.
    return given | {"takes": keywords["takes"]} if "takes" in keywords else given


def check(fn: object, kind: str, settings: Mapping[str, object]) -> None:
    is_class = inspect.isclass(fn)
    if not callable(fn) or is_class and not any("__call__" in vars(base) for base in fn.__mro__):  # type: ignore[attr-defined]
        shown = f"the class {name_of(fn)}" if is_class else type(fn).__name__
        raise TypeError(f"{kind}() takes a function, or a class with __call__, not {shown}")
    if not is_class and (settings["init_args"] or settings["init_kwargs"]):
        raise TypeError("init_args and init_kwargs are for a class; use functools.partial")
    if isinstance(settings["init_args"], str | bytes | Mapping):
        raise TypeError('init_args is a list of arguments, as in init_args=["name"]')
    if not isinstance(settings["init_kwargs"], dict | None):
        raise TypeError("init_kwargs is a dict of arguments")
    if not isinstance(settings["takes"], str | None):
        raise TypeError(f'takes is a name such as "waveform", not {settings["takes"]!r:.60}')
    if not isinstance(settings["outputs"], Mapping | None):
        raise TypeError('outputs gives the type of each column, as in outputs={"score": float}')
    if kind == "filter" and settings["outputs"] is not None:
        raise TypeError("a filter adds no columns, so it takes no outputs")
    if settings["batch_format"] is not None and kind != "map_batches":
        raise TypeError("batch_format is for map_batches()")
    if settings["batch_format"] not in (None, *BATCH_FORMATS):
        raise TypeError(f"batch_format is one of {', '.join(BATCH_FORMATS)}")


def unwrapped(fn: Any) -> Any:
    return unwrapped(fn.func) if isinstance(fn, functools.partial) else fn


def name_of(fn: object) -> str:
    """This is never its repr, which may show its arguments."""
    name = getattr(unwrapped(fn), "__name__", None)
    return name if isinstance(name, str) else type(unwrapped(fn)).__name__


def is_plain_function(fn: object) -> bool:
    """An object is likely to hold a model, and an async function overlaps its calls by itself."""
    fn = unwrapped(fn)
    is_async = inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn)
    return inspect.isroutine(fn) and not inspect.ismethod(fn) and not is_async


def names_a_device(fn: object) -> bool:
    return inspect.isclass(fn) and "device" in inspect.signature(fn).parameters
