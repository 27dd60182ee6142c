"""Exceptions, and where warnings go."""

from ._native import Error

__all__ = ["Error", "RowError", "warn"]


class RowError(Error):
    """A clip could not be read. The message names the line, the file and the cause."""

    __module__ = "pipeline"

    def __init__(self, message: str, id: str | None = None) -> None:
        super().__init__(message)
        self.id = id


def warn(message: str) -> None:
    import logging

    logging.getLogger("pipeline").warning("pipeline: %s", message)
