"""The `pipeline` command. The engine also starts this file by its path, for workers and jobs."""

import os
import signal
import sys
import threading

LIFELINE_VARIABLE = "PIPELINE_STOP_WITH_STDIN"


def stop_when_stdin_closes() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    from pipeline import _native

    # Python's handler only takes a note, which nothing would read until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.environ.pop(LIFELINE_VARIABLE, None):
        threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
    return _native.main()


if __name__ == "__main__":
    if not __package__:
        # This very package, even if its parent process found it by a path of its own.
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        import pipeline  # noqa: F401

        del sys.path[0]
    sys.exit(main())
