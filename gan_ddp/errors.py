"""The ways a command fails on purpose."""

import re
import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import accumulate

_LONGEST_LISTING = 400
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _Explained(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of our frames."""
        return [f"{type(self).__name__}: {printable(str(self))}"]


class UserError(_Explained, ValueError):
    """A mistake in the input. The message names the cause and the mend; the exit status is 2."""


class TrainingError(_Explained, RuntimeError):
    """A run cannot go on, through no mistake in the input; the exit status is 1."""


class LocalError(TrainingError):
    """Unlike the others, this one cannot be agreed among the ranks, so whichever rank meets it reports it."""


class LocalMistake(UserError, LocalError):
    """A mistake that the other ranks could not be told of."""


class PeerLost(LocalError):
    """Another process died or froze."""


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or lists them when none is close."""
    ordered = sorted(choices)
    by_lower_case = {choice.lower(): choice for choice in ordered}
    if close := get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    return f"Choose from: {listing(ordered)}." if ordered else "There is nothing to choose from."


def printable(text: str, one_line: bool = False) -> str:
    """Names may hold what a terminal would obey, or bytes that are no text. Those are shown as Python writes them."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] == "\n" and not one_line else ascii(found[0])[1:-1], text)


def listing(names: Sequence[str]) -> str:
    """As many of the names as fit in a few lines, and the number of the rest."""
    fitting = sum(length <= _LONGEST_LISTING for length in accumulate(len(name) + 2 for name in names))
    shown = [printable(name[:_LONGEST_LISTING], one_line=True) for name in names[: max(fitting, 1)]]
    return ", ".join(shown) + (f" and {more:,} more" if (more := len(names) - len(shown)) else "")


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse to go on without an optional dependency, naming the extra that brings it."""
    from lightning_utilities.core.imports import RequirementCache

    if not RequirementCache(module=module):
        raise UserError(f"{purpose} needs the '{extra}' extra. In the gan_ddp checkout, run: pip install '.[{extra}]'")


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise UserError("gan_ddp does not run on Windows itself, so use WSL: run `wsl --install`, and work inside it.")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ")[:300] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch says so with a RuntimeError, in the words of whichever library asked for the memory."""
    phrases = (
        *("out of memory", "allocate memory", "not enough memory", "bad_alloc"),
        *("_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED"),  # cuBLAS, cuDNN and their kin.
        "was unable to find an engine",  # cuDNN, once no plan's workspace has fitted.
    )
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def list_some(lines: Sequence[str], limit: int) -> str:
    more = [f"and {len(lines) - limit:,} more"] if len(lines) > limit else []
    return "".join(f"\n  {printable(line, one_line=True)}" for line in [*lines[:limit], *more])
