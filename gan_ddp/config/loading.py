"""Reading a configuration: schema defaults, then a YAML file, then `key=value` overrides."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from deepmerge import STRATEGY_END, Merger
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from gan_ddp.config.schema import Config
from gan_ddp.config.stored import flatten, hide_password
from gan_ddp.errors import UserError, suggest

DEFAULT_RECIPE = "quickstart"
_PACKAGE = Path(__file__).parents[1]
# The wheel carries the checkout's configs/ folder as gan_ddp/recipes/.
_RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
# Paths are taken as typed: YAML would read `007` as 7, and cut `my photos #2` short.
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
_KEPT_WHEN_RENAMED = {"lr", "regularizers", "warmup_steps"}
# Sections merge, `{}` empties one, and all else replaces. OmegaConf's merge ignores `{}` and won't change a type.
_MERGER = Merger([(dict, [lambda _, __, old, new: STRATEGY_END if new else {}, "merge"])], ["override"], ["override"])


def list_recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def load_config(recipe_or_file: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Resolve a recipe's name or a YAML file, and overrides such as `"train.steps=1000"`."""
    path = _locate(str(recipe_or_file or DEFAULT_RECIPE))
    values = _read(path)
    changes = [_parse_override(text) for text in ([overrides] if isinstance(overrides, str) else overrides)]
    for change in changes:
        _drop_arguments_of_renamed(values, change, Config().model_dump())
    for change in changes:
        _MERGER.merge(values, change)
    if isinstance(values.setdefault("run", {}), dict) and values["run"].get("dir") is None:
        values["run"]["dir"] = _default_run_dir(path.stem, changes)
    try:
        return Config.model_validate(OmegaConf.to_container(OmegaConf.create(values), resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve '{error.full_key}': {str(error).splitlines()[0]}.") from None
    except ValidationError as error:
        raise UserError(_explain(error)) from None


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") in list_recipes():
        return _RECIPES / f"{name.removesuffix('.yaml')}.yaml"
    if path.is_dir():
        raise UserError(f"'{name}' is a folder. --config takes a file, such as {path / 'config.yaml'}.")
    raise UserError(f"'{name}' is neither a file nor a recipe. {suggest(path.stem, list_recipes())}")


def _read(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        text = yaml.reader.Reader(raw).prefix(len(raw)).strip("\ufeff\0")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text: {error.reason}. Save it again as UTF-8.") from None
    # Editors leave tabs at the ends of lines, and text pasted from a web page brings no-break spaces.
    text = "\n".join(line.rstrip() for line in text.replace("\N{NO-BREAK SPACE}", " ").splitlines())
    try:
        if not isinstance(yaml.compose(text), yaml.MappingNode | None):
            raise UserError(f"{path} must hold sections, such as 'train:', with 'key: value' lines below them.")
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    return {section: entries for section, entries in values.items() if entries is not None}


def _parse_override(text: str) -> dict[str, Any]:
    key, equals, typed = (part.strip() for part in text.partition("="))
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise UserError(f"'{hide_password(text)}' is not an override. Write key=value, as in train.steps=1000.")
    value: Any
    if key in _PATH_KEYS and typed != "null" and not typed.startswith(("'", '"')):
        value = typed
    else:
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={typed}"]))
        except (yaml.YAMLError, OmegaConfBaseException):
            raise UserError(f"The value of '{key}' is not valid YAML. Check its brackets and quotes.") from None
        value = parsed["value"]
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _drop_arguments_of_renamed(values: dict[str, Any], change: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Adam's betas mean nothing to SGD, so a component that is given another name starts afresh."""
    if "name" in change and "name" in defaults and change["name"] != values.get("name", defaults["name"]):
        for key in values.keys() - _KEPT_WHEN_RENAMED:
            del values[key]
    for key, below in change.items():
        if all(isinstance(level, dict) for level in (below, values.get(key), defaults.get(key))):
            _drop_arguments_of_renamed(values[key], below, defaults[key])


def _default_run_dir(recipe: str, changes: list[dict[str, Any]]) -> str:
    """Named after what would make another run of it, so that trying other data does not collide."""
    changed = {key: value for change in changes for key, value in flatten(change).items()}
    names = [
        Path(str(changed[key])).name
        for key in ("model.name", "data.inputs", "data.source", "run.init_from")
        if changed.get(key)
    ]
    return "runs/" + "-".join(re.sub(r"[^\w.]+", "-", name).strip("-") for name in [recipe, *names])


def _explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            typed = next(iter(flatten({key: problem["input"]})), key)
            problems.append(f"Unknown key '{typed}'. {_suggest_key(typed)}")
        elif problem["type"] in ("model_type", "dict_type"):
            problems.append(f"'{key}' is a section, so set the keys inside it. {_suggest_key(f'{key}.name')}")
        else:
            problems.append(f"'{key}' is {hide_password(repr(problem['input']))}: {problem['msg']}.")
    return " ".join(problems)


def _suggest_key(typed: str) -> str:
    known = list(_keys(Config))
    same_ending = [key for key in known if key.rpartition(".")[2] == typed.rpartition(".")[2].lower()]
    same_section = [key for key in known if key.partition(".")[0] == typed.partition(".")[0].lower()]
    if likely := [key for key in same_ending if key in same_section] or same_ending:
        return f"Did you mean {' or '.join(map(repr, likely))}?"
    return suggest(typed, same_section or known)


def _keys(section: type[BaseModel], prefix: str = "") -> Iterable[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name
