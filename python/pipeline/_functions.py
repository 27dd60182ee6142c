"""Makes a step of a function or a class from the caller's own script."""

import base64
import functools
import inspect
import platform
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from ._annotations import is_typed_dict, resolved, returned_by
from ._results import BatchFormat

BATCH_FORMATS = get_args(BatchFormat)
# These of a model's settings mean something to a function too.
PLACEMENT_KEYWORDS = (
    *("batch_size", "replicas", "streams", "device", "workers"),
    *("dtype", "option", "model_timeout"),
)


def step_of(
    fn: Callable[..., Any],
    kind: str,
    /,
    *,
    outputs: object = None,
    sample_rate: int | None = None,
    feature_dim: int | None = None,
    batch_format: str | None = None,
    init_args: Iterable[Any] = (),
    init_kwargs: Mapping[str, Any] | None = None,
    **others: object,
) -> dict[str, object]:
    """The table of a model's step, whose `code` holds `fn` with the values that it captures now.

    `kind` is the name of the method of `Flow` that was given `fn`.
    """
    # This keeps cloudpickle out of programs that send no code.
    from ._pickling import pickled

    if isinstance(init_args, str | bytes | Mapping):
        raise TypeError(f"init_args is a list of arguments, not {type(init_args).__name__}")
    if outputs is None and is_typed_dict(own := getattr(fn, "outputs", None)):
        outputs = own
    settings = {
        "takes": others.get("takes"),
        "outputs": resolved(outputs),
        "sample_rate": sample_rate,
        "feature_dim": feature_dim,
        "batch_format": batch_format,
        "init_args": tuple(init_args) or None,
        "init_kwargs": dict(init_kwargs or {}) or None,
    }
    check(fn, kind, settings)
    placement = {key: value for key, value in others.items() if key != "takes"}
    if kind != "infer" and (unknown := placement.keys() - PLACEMENT_KEYWORDS):
        known = ", ".join([*settings, *PLACEMENT_KEYWORDS])
        raise TypeError(f"{kind}() has no keyword {min(unknown)!r}; its keywords are {known}")
    if outputs is None and kind in ("map", "flat_map", "infer"):
        settings["returned"] = returned_by(unwrapped(fn))
    # To a stage, `takes=None` says that it needs neither audio nor text.
    given = {key: value for key, value in settings.items() if value is not None or key in others}
    name = name_of(fn)
    code = pickled(name, fn, given)
    table: dict[str, object] = {"model": f"python:{name}"}
    if kind != "infer" and not names_a_device(fn):
        table["device"] = "cpu"
    table |= {key: value for key, value in placement.items() if value is not None}
    table["code"] = {
        "role": kind,
        "digest": code.digest,
        "python": f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}",
        "interpreter": sys.executable,
        "is_elastic": kind != "infer" and is_plain_function(fn),
        "contents": {"pickle": base64.b64encode(code.data).decode(), "texts": code.texts},
    }
    return table


def check(fn: object, kind: str, settings: Mapping[str, object]) -> None:
    is_class = inspect.isclass(fn)
    if not callable(fn) or is_class and not any("__call__" in vars(base) for base in fn.__mro__):  # type: ignore[attr-defined]
        shown = f"the class {name_of(fn)}" if is_class else type(fn).__name__
        raise TypeError(f"{kind}() takes a function, or a class with __call__, not {shown}")
    if not is_class and (settings["init_args"] or settings["init_kwargs"]):
        raise TypeError("init_args and init_kwargs are for a class; use functools.partial")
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
