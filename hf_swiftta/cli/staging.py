"""Where an export's files wait until they have been checked."""

from __future__ import annotations

import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..hub.disk import LOCK, locked

FOLDER = "swiftta-unfinished-export"


@contextmanager
def staged_for(output: Path) -> Iterator[Path]:
    """An empty folder inside `output`, which is removed afterwards, as are the folders made for it that stay empty.

    A kill cannot be caught. So the folder is in plain sight, and the next export to `output` removes it.
    """
    folder = output / FOLDER
    made = [path for path in (output, *output.parents) if not path.exists()]

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            for path in made:
                path.rmdir()

    with ExitStack() as cleanup, ExitStack() as lock:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if signal.getsignal(number) == signal.SIG_DFL:  # which ends the process with no cleanup
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                cleanup.callback(signal.signal, number, signal.SIG_DFL)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.enter_context(locked(folder / LOCK))
        except TimeoutError:
            raise ValueError(f"Another export is writing to {output}. Choose another --output.") from None
        cleanup.callback(remove)
        shutil.rmtree(folder / "files", ignore_errors=True)
        (folder / "files").mkdir()
        yield folder / "files"
