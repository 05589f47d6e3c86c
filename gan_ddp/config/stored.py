"""A configuration as it is written to files and logs: plain values, no password, and no text from the environment."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any
from urllib.parse import unquote

import yaml

from gan_ddp.config.interpolation import escaped, with_references
from gan_ddp.config.schema import Config

TAG = "tag:yaml.org,2002:"
# What we read as a number. Leading zeros, and underscores that do not group thousands, make a name.
NUMBERS = {
    f"{TAG}int": re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+|0x[0-9a-fA-F]+)$"),
    f"{TAG}float": re.compile(
        r"(?=.*[.eE])[-+]?([0-9]+(_[0-9]{3})*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?$|[-+]?\.(inf|Inf|INF)$|\.(nan|NaN|NAN)$"
    ),
}
_NUMBER_OR_FLAG = re.compile(r"(?i)[-+]?\d{1,6}(\.\d*)?(e[-+]?\d+)?|true|false")
# These name a choice, which is no secret, and which a stored model needs wherever it is loaded.
_CHOICES = {("model", "name"), ("task", "name"), ("data", "fit"), ("data", "side_by_side"), ("data", "label_maps")}
_REDIS_URL = re.compile(r"(?i)(rediss?|unix)://")
_QUERY_ENTRY = re.compile(r"(?<=[?&])([\w%]+)=[^&]*(?:&(?![\w%]+=)[^&]*)*&?")  # A bare & is part of the value.
Place = tuple[Any, ...]  # The keys and indices that lead to a value.


class _Dumper(yaml.SafeDumper):
    """Quotes any text that we, or YAML's own rules, would read as something else."""


for _tag, _form in NUMBERS.items():
    _Dumper.add_implicit_resolver(_tag, _form, list("-+.0123456789"))


def hide_password(text: str) -> str:
    """Take every password out of a URL: the user's, and those in its query, such as a TLS key's."""
    text = _QUERY_ENTRY.sub(lambda entry: "" if "passw" in unquote(entry[1]).lower() else entry[0], text)
    return re.sub(r"://(?:([^:/@]*):.*|[^:/]*)@", lambda found: f"://{found[1]}@" if found[1] else "://", text)


def find_references(config: Config, values: dict[str, Any]) -> dict[Place, tuple[Any, str]]:
    """Where `config`, which was resolved from `values`, has text from the environment: that text, and its reference."""
    found, plain = {}, escaped(config.model_dump(mode="json"))
    for place, reference in _leaves(with_references(values)):
        if isinstance(reference, str) and "${oc.env:" in reference and place not in _CHOICES:
            value = _at(plain, place)
            if value != reference and _may_be_secret(value, place):
                found[place] = value, reference if isinstance(value, str) else f"${{oc.decode:{reference}}}"
    return found


def _may_be_secret(value: Any, place: Place) -> bool:
    """A number that shapes the nets is none, and a stored model has to be built without the environment."""
    is_number = place[0] in ("model", "task") and _NUMBER_OR_FLAG.fullmatch(str(value))
    return not is_number and any(isinstance(leaf, str) for _, leaf in _leaves(value))


def _leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*place, str(key) if isinstance(value, dict) else key))
    else:
        yield place, value


def _at(values: Any, place: Place) -> Any:
    with suppress(LookupError, TypeError):
        return reduce(getitem, place, values)


def put_references(values: dict[str, Any], config: Config) -> dict[str, Any]:
    """Some of `config`'s values, changed in place to hold no text from the environment."""
    for place, (value, reference) in config._references.items():
        if _at(values, place) == value:
            _at(values, place[:-1])[place[-1]] = reference
    return values


def to_plain(config: Config) -> dict[str, Any]:
    """Values that resolve to `config` again, in the same environment and but for passwords."""
    plain = put_references(escaped(config.model_dump(mode="json")), config)
    for place, value in list(_leaves(plain)):
        if isinstance(value, str) and (place[0] == "strategy" or _REDIS_URL.match(value)):
            _at(plain, place[:-1])[place[-1]] = hide_password(value)
    return plain


def to_yaml(config: Config) -> str:
    """Text that reads back as `config`. With an invisible character in it, all beyond ASCII are escaped."""
    plain = to_plain(config)
    is_visible = json.dumps(plain, ensure_ascii=False).isprintable()
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=is_visible, width=1 << 20)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat
