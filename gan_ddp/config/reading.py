"""From a YAML file, or a `key=value` override, to plain values.

YAML's own rules would read `0123` as 83, `2024_01_05` as a number and `1e5` as text, and would follow aliases for ever.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from gan_ddp.config.interpolation import MOST_VALUES, as_path, weight
from gan_ddp.config.stored import NUMBERS, TAG, hide_password
from gan_ddp.errors import UserError

MOST_BYTES, MOST_LEVELS = 1 << 20, 32
# Paths are taken as typed: YAML would read `1.10` as 1.1, and cut `my photos #2` short.
_PATH_KEYS = {
    "run.dir",
    "run.init_from",
    "data.source",
    "data.inputs",
    "data.cache_dir",
    "task.weights",
    "eval.weights",
    "strategy.url",
}
_KEY = re.compile(r"[\w-]+(\.[\w-]+)*")
_VARIANT = re.compile(r"^((fine_tuning|from_size\.\w+)(\.|$))+")
_SECTION = re.compile(
    r"\w*|optim\.\w+|model\.(generator|discriminator)|loss\.regularizers(\.[\w-]+)?"
)  # Below these, a dot is part of a name.
_LARGE_COUNT = re.compile(r"(steps|every|samples|images|seed|\.at)$")
_TOO_DEEP = f"values are nested more than {MOST_LEVELS} deep"
# Text pasted from a web page has no-break spaces for its layout. In any other file, they are part of a name.
_PASTED = re.compile(r"(^ *|[:,{\[])\xa0|\xa0[#}\]]", re.MULTILINE)


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise UserError(f"{path} is over {MOST_BYTES >> 20} MB, the limit for a configuration. Give a YAML file.")
        text = yaml.reader.Reader(raw).prefix(len(raw)).strip("\ufeff\0")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text: {error.reason}. Save it again as UTF-8.") from None
    text = "\n".join(line.rstrip() for line in text.splitlines())  # Editors leave tabs there.
    try:
        values = _parse(text.replace("\xa0", " ") if _PASTED.search(text) else text, "")
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        verdict = ":" if isinstance(error, _Refusal) else " is not valid YAML:"
        mend = " Indent with spaces, not tabs." * (r"character '\t'" in str(error.problem))
        raise UserError(f"{path}{line}{verdict} {error.problem}.{mend}") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold sections, such as 'train:', with 'key: value' lines below them.")
    return {section: entries for section, entries in (values or {}).items() if entries is not None}


def read_override(text: str) -> dict[str, Any]:
    key, equals, typed = text.partition("=")
    key, typed = key.strip(), typed.strip(" \t\r\n")
    if not equals or not _KEY.fullmatch(key):
        raise UserError(f"'{hide_password(text)}' is not an override. Write key=value, as in train.steps=1000.")
    if key.count(".") >= MOST_LEVELS:
        raise UserError(f"Cannot read '{key[:40]}...': {_TOO_DEEP}.")
    if key in _PATH_KEYS and typed != "null" and not typed.startswith(("'", '"')):
        return _nested(key.split("."), as_path(typed))
    try:
        return _nested(key.split("."), _parse(typed.replace("\xa0", " ") if _PASTED.search(typed) else typed, key))
    except _Refusal as error:
        raise UserError(f"Cannot read the value of '{key}': {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"The value of '{key}' is not valid YAML. Check its brackets and quotes.") from None


def _parse(text: str, key: str) -> Any:
    loader = _Loader(text)
    try:
        return loader.value(root, key, key.count(".")) if (root := loader.get_single_node()) else None
    except RecursionError:
        raise _Refusal(_TOO_DEEP) from None


class _Refusal(yaml.MarkedYAMLError):
    def __init__(self, problem: str, node: yaml.Node | None = None) -> None:
        super().__init__(problem=problem, problem_mark=node.start_mark if node else None)


class _Loader(yaml.SafeLoader):
    """It builds values itself, as what a scalar means depends on its key."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own attribute)
        first: [(tag, form) for tag, form in forms if tag.removeprefix(TAG) in ("null", "bool", "merge")]
        for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _count = 0

    def value(self, node: yaml.Node, key: str, level: int) -> Any:
        self._count += weight(node.value)
        if self._count > MOST_VALUES:
            raise _Refusal(f"there are more than {MOST_VALUES:,} values, counting each use of an alias", node)
        if level > MOST_LEVELS:
            raise _Refusal(_TOO_DEEP, node)
        if node.tag.removeprefix(TAG) not in ("map", "seq", "str", "int", "float", "bool", "null"):
            raise _Refusal(f"the tag {node.tag} is not for a configuration, which holds plain values", node)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, _VARIANT.sub("", key), level)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, key, level + 1) for item in node.value]
        return self._scalar(node, _VARIANT.sub("", key))

    def _scalar(self, node: yaml.Node, key: str) -> Any:
        if key in _PATH_KEYS and node.tag != f"{TAG}null":
            return as_path(node.value)
        if _LARGE_COUNT.search(key) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", node.value):
            readings = f"{float(node.value):g} or {node.value.replace('.', '')}"
            raise _Refusal(f"'{key}' is {node.value}, which could mean {readings}. Write one of those", node)
        try:
            return self.construct_object(node, deep=True)
        except (ValueError, LookupError):
            raise _Refusal(f"'{node.value[:40]}' cannot be read as {node.tag.removeprefix(TAG)}", node) from None

    def _mapping(self, node: yaml.Node, key: str, level: int) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        seen = set()
        for left, right in node.value:
            if left.tag == f"{TAG}merge":
                for source in right.value if isinstance(right, yaml.SequenceNode) else [right]:
                    if not isinstance(source, yaml.MappingNode):
                        raise _Refusal("'<<' takes a section, or a list of sections", source)
                    inherited = self.value(source, key, level + 1) | inherited
                continue
            if not isinstance(left, yaml.ScalarNode):
                raise _Refusal("a key must be a plain name. Put a value with ${...} in quotes", left)
            name = self.value(left, "", level)
            is_dotted = isinstance(name, str) and _SECTION.fullmatch(key) and _KEY.fullmatch(name)
            parts = name.split(".") if is_dotted else [name]
            value = self.value(right, f"{key}.{name}".lstrip("."), level + len(parts))
            if name in seen or not _add(own, _nested(parts, value)):
                raise _Refusal(f"found duplicate key {name}", left)
            seen.add(name)
        return inherited | own


for _tag, _form in NUMBERS.items():
    _Loader.add_implicit_resolver(_tag, _form, list("-+.0123456789"))


def _nested(parts: list[Any], value: Any) -> Any:
    return {parts[0]: _nested(parts[1:], value)} if parts else value


def _add(section: dict[Any, Any], entries: dict[Any, Any]) -> bool:
    """False if that would give a key a second value."""
    for name, value in entries.items():
        if name not in section:
            section[name] = value
        elif not (isinstance(value, dict) and isinstance(section[name], dict) and _add(section[name], value)):
            return False
    return True
