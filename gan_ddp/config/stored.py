"""A configuration as it is written to files and logs: plain values, and no password."""

import json
import re
from typing import Any

import yaml

from gan_ddp.config.interpolation import escaped
from gan_ddp.config.schema import Config

TAG = "tag:yaml.org,2002:"
# What we read as a number. Leading zeros, and underscores that do not group thousands, make a name.
NUMBERS = {
    f"{TAG}int": re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+|0x[0-9a-fA-F]+)$"),
    f"{TAG}float": re.compile(
        r"(?=.*[.eE])[-+]?([0-9]+(_[0-9]{3})*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?$|[-+]?\.(inf|Inf|INF)$|\.(nan|NaN|NAN)$"
    ),
}


class _Dumper(yaml.SafeDumper):
    """Quotes any text that we, or YAML's own rules, would read as something else."""


for _tag, _form in NUMBERS.items():
    _Dumper.add_implicit_resolver(_tag, _form, list("-+.0123456789"))


def hide_password(text: str) -> str:
    """Take the password out of a URL, wherever a Redis URL can carry one."""
    text = re.sub(r"(://[^:/@]*):.*@", r"\1@", text).replace("://@", "://")
    return re.sub(r"(?<=[?&])password=[^&]*&?", "", text)


def to_plain(config: Config) -> dict[str, Any]:
    plain = config.model_dump(mode="json")
    strategy = plain["strategy"]
    plain["strategy"] = {key: hide_password(item) if isinstance(item, str) else item for key, item in strategy.items()}
    return plain


def to_yaml(config: Config) -> str:
    """Text that reads back as `config`. With an invisible character in it, all beyond ASCII are escaped."""
    plain = escaped(to_plain(config))
    is_visible = json.dumps(plain, ensure_ascii=False).isprintable()
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=is_visible, width=1 << 20)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat
