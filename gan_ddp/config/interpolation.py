"""`${train.steps}` and `${oc.env:HOME}` in values, which OmegaConf fills in."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gan_ddp.config.schema import Config
from gan_ddp.errors import UserError, first_line

MOST_VALUES = 20_000
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_FROM_ENVIRONMENT = re.compile(r"(?<!\\)((?:\\\\)*)\$\{\s*oc\.env\s*:")
_MARK = re.compile("ganddp([0-9a-f]+)mark")
# `${HOME}` is left to be refused: it is surely not meant as a folder's name.
_NAMES_NOTHING = re.compile(rf"(?<!\\)\$\{{(?!\s*(\w*[.:]|({'|'.join(Config.model_fields)}|[A-Z_]{{2,}})\s*\}}))")


def resolved(values: dict[str, Any]) -> Any:
    if "${" not in repr(values):
        return values
    _refuse_explosion(values)
    try:
        return OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(
            f"Cannot resolve '{error.full_key}': {first_line(error)}. "
            r"Write ${section.key} for a setting, ${oc.env:NAME} for a variable, or \${ for the text itself."
        ) from None
    except RecursionError:
        raise UserError("Cannot resolve the configuration: its ${...} are nested too deep.") from None


def with_references(values: dict[str, Any]) -> Any:
    """As `escaped(resolved(values))`, but what the environment would give is left as its `${oc.env:NAME}`."""
    if "oc.env" not in repr(values):
        return escaped(resolved(values))
    marked = resolved(_each_text(values, _marked))
    return _each_text(escaped(marked), lambda text: _MARK.sub(lambda mark: bytes.fromhex(mark[1]).decode(), text))


def _marked(text: str) -> str:
    """With each reference to the environment in letters and digits, which pass unharmed through resolving."""
    while found := _FROM_ENVIRONMENT.search(text):
        start = found.end(1)
        depths = accumulate({"{": 1, "}": -1}.get(letter, 0) for letter in text[start + 1 :])
        end = start + 2 + next((place for place, depth in enumerate(depths) if depth == 0), len(text))
        text = f"{text[:start]}ganddp{text[start:end].encode().hex()}mark{text[end:]}"
    return text


def escaped(value: Any) -> Any:
    """What `resolved` turns back into `value`."""
    return _each_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def as_path(typed: str) -> str:
    """In a path, a `${x}` that can be no setting is part of the name."""
    return _NAMES_NOTHING.sub(r"\\${", typed)


def weight(value: Any) -> int:
    """How many values this counts as. A long text counts as several."""
    return 1 + len(value) // 100 if isinstance(value, str) else 1


def _refuse_explosion(values: dict[str, Any]) -> None:
    """A few references to references can stand for billions of values."""
    pending: list[tuple[list[str], Any]] = [([], values)]
    count = 0
    while pending:
        path, value = pending.pop()
        if (count := count + weight(value)) > MOST_VALUES:
            raise UserError(
                f"Cannot resolve '{'.'.join(path)}': its ${{...}} go in a circle, "
                f"or bring the configuration to more than {MOST_VALUES:,} values."
            )
        pending += [([*path, key], item) for key, item in _entries(value).items()]
        for dots, name in _REFERENCE.findall(value) if isinstance(value, str) else []:
            target = [*(path[: -len(dots)] if dots else []), *re.findall(r"[\w-]+", name)]
            found: Any = values
            for part in target:
                found = _entries(found).get(part)
            pending.append((target, found))


def _entries(value: Any) -> dict[str, Any]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(key): item for key, item in pairs}
