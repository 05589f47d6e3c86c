"""A notebook's outputs that change in place. They need IPython, which every kernel has, and no widgets."""

import html
import io
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from PIL import Image
from rich.progress import Progress, Task, TaskID

WIDEST = 1536  # Pixels. The notebook's file holds every picture that it shows.
_COMFORTABLE, _MOST_ENLARGED = 720, 4
_SECONDS_BETWEEN_UPDATES, _SECONDS_UNSEEN = 0.25, 1.0


def to_png(picture: Image.Image) -> bytes:
    """At a size that suits a page. A small one is enlarged here, as a browser would blur it."""
    factor = max(min(_COMFORTABLE // max(picture.size), _MOST_ENLARGED), 1)
    picture = picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.NEAREST)
    picture.thumbnail((WIDEST, WIDEST))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Bars(Progress):
    """Rich's own need ipywidgets. These show only for work that takes a while, and go with it unless they are kept."""

    _bars: Any = None  # IPython's handles to the two outputs.
    _picture: Any = None
    _due = 0.0

    def start(self) -> None:
        self._due = time.monotonic() + _SECONDS_UNSEEN

    def keep(self) -> None:
        """Show them now and for good, with a place for a picture below."""
        self._draw()
        self._picture = _output()

    def illustrate(self, path: Path) -> None:
        with Image.open(path) as picture:
            content = {"image/png": to_png(picture), "text/plain": path.name}
        (self._picture or _output()).update(content, raw=True)

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        if time.monotonic() >= self._due:
            self._draw()

    def stop(self) -> None:
        if self._picture:
            self._draw()
        elif self._bars:
            self._bars.update({}, raw=True)
        self._bars = self._picture = None

    def refresh(self) -> None:
        """Rich calls this for each new row, which need not show yet."""

    def _draw(self) -> None:
        self._bars = self._bars or _output()
        plain, marked_up = zip(*map(_row, self.tasks), strict=True)
        self._bars.update({"text/plain": "\n".join(plain), "text/html": "".join(marked_up)}, raw=True)
        self._due = time.monotonic() + _SECONDS_BETWEEN_UPDATES


def _row(task: Task) -> tuple[str, str]:
    """As text and as HTML. The note has a line of its own, as it can fill one."""
    left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
    title, count, note = task.description, f"{task.completed}/{task.total}{left}", task.fields["note"]
    bar = f'<progress value="{task.completed}" max="{task.total}" style="width:40%;vertical-align:middle"></progress>'
    return f"{title} {count}  {note}", (
        f'<pre style="white-space:pre-wrap">{html.escape(title)} {bar} {count}\n{html.escape(note)}</pre>'
    )


def _output() -> Any:
    from IPython.display import display

    return display(display_id=True)
