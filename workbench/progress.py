"""The progress bar of long calls, in a terminal or a notebook."""

import sys
import threading
from typing import Any, Self
from weakref import WeakValueDictionary

from tqdm import tqdm


class _OpenBars(threading.local):
    def __init__(self) -> None:
        self.silences = 0  # The disabled bars that this thread is inside.
        self.newest: WeakValueDictionary[str, tqdm] = WeakValueDictionary()  # By description.


_open = _OpenBars()


class progress_bar(tqdm):
    """A `tqdm` that clears itself at the end. In the block of a disabled one, no other shows.

    It replaces any bar with the same description, so that the rows of a batch show one line.
    In a notebook it is plain text, since a widget would reopen as "model not found".
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._silent = bool(options.get("disable"))
        if _open.silences:
            options["disable"] = True
        ipython = sys.modules.get("IPython")
        if hasattr(ipython and ipython.get_ipython(), "kernel"):
            options |= {"file": _CellLine(), "ncols": 80, "position": 0, "ascii": False}
            if threading.current_thread() is not threading.main_thread():
                options["disable"] = True  # A widget's thread has no cell to write to.
        if (name := options.get("desc")) and not options.get("disable"):
            if (older := _open.newest.pop(name, None)) is not None:
                older.close()
            _open.newest[name] = self
        super().__init__(*arguments, **{"leave": False, **options})

    def __enter__(self) -> Self:
        _open.silences += self._silent
        return self

    def __exit__(self, *error: Any) -> None:
        _open.silences -= self._silent
        super().__exit__(*error)


class _CellLine:
    """A stream whose latest line is one output of the running cell."""

    _output: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        line = {"text/plain": text.strip()} if text.strip() else {}
        if self._output is not None:
            self._output.update(line, raw=True)
        elif line:
            self._output = display(line, raw=True, display_id=True)

    def flush(self) -> None:
        """Each write is sent at once."""
