"""The ways a command fails on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the mend; the exit status is 2."""


class TrainingError(RuntimeError):
    """A run cannot go on, through no mistake in the input; the exit status is 1."""


class LocalError(TrainingError):
    """Unlike the others, this one cannot be agreed among the ranks, so whichever rank meets it reports it."""


class PeerLost(LocalError):
    """Another process died or froze."""


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or all of them when none is close."""
    ordered = sorted(choices)
    if close := get_close_matches(wrong.lower(), ordered, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(ordered)}." if ordered else "There is nothing to choose from."


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse to go on without an optional dependency, naming the extra that brings it."""
    from lightning_utilities.core.imports import RequirementCache

    if not RequirementCache(module=module):
        raise UserError(f"{purpose} needs the '{extra}' extra. In the gan_ddp checkout, run: pip install '.[{extra}]'")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ")[:300] or type(error).__name__
