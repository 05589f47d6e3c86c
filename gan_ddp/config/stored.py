"""A configuration as it is written to files and logs: plain values, and no password."""

import re
from typing import Any

from omegaconf import OmegaConf

from gan_ddp.config.schema import Config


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
    return OmegaConf.to_yaml(to_plain(config))


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat
