"""Putting a configuration together: the schema's defaults, a recipe, a user's file and `key=value` overrides."""

import re
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from deepmerge import STRATEGY_END, Merger
from pydantic import BaseModel, ValidationError

from gan_ddp.config.interpolation import escaped, resolved
from gan_ddp.config.migrations import migrate_file
from gan_ddp.config.reading import read_file, read_override
from gan_ddp.config.recipes import (
    DEFAULT_RECIPE,
    RECIPE_FOR_OTHER_NETS,
    RECIPES,
    list_recipes,
    parts_that_apply,
    read_recipe,
)
from gan_ddp.config.schema import ROLES, Config
from gan_ddp.config.stored import find_references, flatten, hide_password, put_references
from gan_ddp.errors import UserError, suggest

_KEPT_WHEN_RENAMED = {"lr", "clip_norm", "regularizers", "terms", "warmup_steps", *ROLES}
_COMPONENTS = {  # The name that each has by default, by the pattern of its key.
    **{key: section.name for key, section in Config() if hasattr(section, "name")},
    r"optim\.\w+": Config().optim.generator.name,
    r"model\.(generator|discriminator)": "",
}
# Sections merge, `{}` empties one, and all else replaces. OmegaConf's merge ignores `{}` and won't change a type.
_MERGER = Merger([(dict, [lambda _, __, old, new: STRATEGY_END if new else {}, "merge"])], ["override"], ["override"])


def load_config(recipe_or_file: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Resolve a recipe's name or a YAML file, and overrides such as `"train.steps=1000"`.

    What follows from a stored run, or from the model in `run.init_from`, is filled in by `train`.
    """
    changes = [read_override(text) for text in ([overrides] if isinstance(overrides, str) else overrides)]
    return _request(recipe_or_file, changes).resolve()


def with_source(config: Config | str | Path | None, source: str) -> Config:
    """As with the override `data.source`, but the path is taken as it is. A `Config` keeps its run folder."""
    change = {"data": {"source": escaped(source)}}
    if not isinstance(config, Config):
        return _request(config, [change]).resolve()
    request = Request.of(config)
    return replace(request, overrides=[*request.overrides, change]).resolve()


def _request(recipe_or_file: str | Path | None, changes: list[dict[str, Any]]) -> "Request":
    path = _locate(str(recipe_or_file or DEFAULT_RECIPE))
    is_recipe = path.resolve() == (RECIPES / f"{path.stem}.yaml").resolve()
    file = None if is_recipe else migrate_file(read_file(path))
    recipe = path.stem if is_recipe and recipe_or_file else None
    return Request(recipe, file, changes, _default_run_dir(path.stem, changes))


@dataclass(frozen=True)
class Inherited:
    """What a stored run or model settles. It beats the recipe, and yields to the user."""

    recipe: str | None = None  # For a user who named none.
    settings: list[dict[str, Any]] = field(default_factory=list)
    is_whole: bool = False  # It is a run's own configuration, and takes the recipe's place.
    has_generator: bool = True  # Otherwise G starts afresh, and that is no fine-tuning.


@dataclass(frozen=True)
class Request:
    """What a user asked for."""

    recipe: str | None
    file: dict[str, Any] | None  # Of the user's own.
    overrides: list[dict[str, Any]]
    default_run_dir: str
    has_own_nets: bool = False  # G or D is passed as an object.
    has_own_task: bool = False

    def resolve(self, inherited: Inherited | None = None) -> Config:
        inherited = inherited or Inherited()
        # The first pass finds the nets and the size, which choose among the recipes' values for the second.
        config = self._merged(inherited, self._merged(inherited, None))
        config._origin = self, config.model_dump()
        return config

    @classmethod
    def of(cls, config: Config) -> "Request":
        """A configuration that was made or changed in Python is the user's in every value that it sets."""
        request, result = config._origin or (None, None)
        if request is None or result != config.model_dump():
            values = put_references(escaped(config.model_dump(mode="json", exclude_unset=True)), config)
            request = cls(None, values, [], config.run.dir)
        run_dir = put_references({"run": {"dir": escaped(config.run.dir)}}, config)
        return replace(request, overrides=[*request.overrides, run_dir])

    def sets(self, key: str) -> bool:
        return any(key in flatten(part) for part in [self.file or {}, *self.overrides])

    def _merged(self, inherited: Inherited, draft: Config | None) -> Config:
        name = self.recipe or inherited.recipe or (DEFAULT_RECIPE if self.file is None else None)
        recipe = read_recipe(name) if name and not inherited.is_whole else {}
        has_other_nets = bool(recipe) and draft is not None and self._has_other_nets(recipe, draft)
        if name == DEFAULT_RECIPE and has_other_nets:  # Its nets work only as a pair, and its settings only for them.
            recipe = read_recipe(RECIPE_FOR_OTHER_NETS)
        values: dict[str, Any] = {"run": {"recorded_recipe": name}}
        below, above = (parts_that_apply(each, draft, inherited.has_generator) for each in (recipe, self.file or {}))
        if draft and draft.data.condition:  # A mirror image would have another pose or position, and the same label.
            below = [*below, {"data": {"flip": False}}]
        has_other_task = self.has_own_task or (draft is not None and draft.task.name != "generate")
        if name == "few_photos" and (has_other_nets or has_other_task):  # The Fréchet loss needs that D and that task.
            below = [*below, {"train": {"pretrain_steps": 0, "d_warmup_steps": 0}}]
        for part in [*below, *inherited.settings, *above]:
            _lay_over(values, [part])
        _lay_over(values, self.overrides)
        if isinstance(values["run"], dict) and values["run"].get("dir") is None:
            values["run"]["dir"] = self.default_run_dir
        try:
            config = Config.model_validate(resolved(values))
        except ValidationError as error:
            raise UserError(_explain(error)) from None
        config._references = find_references(config, values)
        return config

    def _has_other_nets(self, recipe: dict[str, Any], draft: Config) -> bool:
        names = {draft.model.name, *(draft.model.of(role).name for role in ROLES)}
        return self.has_own_nets or names != {recipe["model"]["name"]}


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") in list_recipes():
        return RECIPES / f"{name.removesuffix('.yaml')}.yaml"
    if path.is_dir():
        raise UserError(f"'{name}' is a folder. --config takes a file, such as {path / 'config.yaml'}.")
    raise UserError(f"'{name}' is neither a file nor a recipe. {suggest(path.stem, list_recipes())}")


def _lay_over(values: dict[str, Any], changes: list[dict[str, Any]]) -> None:
    for change in changes:
        _drop_arguments_of_renamed(values, change, "")
    for change in filter(None, changes):
        _MERGER.merge(values, deepcopy(change))


def _drop_arguments_of_renamed(values: dict[str, Any], change: dict[str, Any], path: str) -> None:
    """Adam's betas mean nothing to SGD, so a component that is given another name starts afresh."""
    default = next((name for pattern, name in _COMPONENTS.items() if re.fullmatch(pattern, path)), None)
    if default is not None and "name" in change and change["name"] != values.get("name", default):
        for key in values.keys() - _KEPT_WHEN_RENAMED:
            del values[key]
    for key, below in change.items():
        if isinstance(below, dict) and isinstance(values.get(key), dict):
            _drop_arguments_of_renamed(values[key], below, f"{path}.{key}".lstrip("."))


def _default_run_dir(recipe: str, changes: list[dict[str, Any]]) -> str:
    """Named after what would make another run of it, so that trying other data does not collide."""
    changed = {key: value for change in changes for key, value in flatten(change).items()}
    names = [
        Path(str(changed[key])).name
        for key in (
            "model.name",
            "model.generator.name",
            "model.discriminator.name",
            "data.inputs",
            "data.source",
            "run.init_from",
        )
        if changed.get(key)
    ]
    return "runs/" + "-".join(re.sub(r"[^\w.]+", "-", name).strip("-") for name in [recipe, *names])


def _explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        is_no_net = problem["type"] == "model_type" and key.startswith("optim.") and problem["loc"][1] not in ROLES
        if problem["type"] == "extra_forbidden" or is_no_net:
            typed = next(iter(flatten({key: problem["input"]})), key)
            problems.append(f"Unknown key '{typed}'. {_suggest_key(typed)}")
        elif problem["type"] in ("model_type", "dict_type"):
            problems.append(f"'{key}' is a section, so set the keys inside it. {_suggest_key(f'{key}.name')}")
        else:
            problems.append(f"'{key}' is {hide_password(repr(problem['input']))[:200]}: {problem['msg']}.")
    return " ".join(problems)


def _suggest_key(typed: str) -> str:
    known = list(_keys(Config))
    same_ending = [key for key in known if key.rpartition(".")[2] == typed.rpartition(".")[2].lower()]
    same_section = [key for key in known if key.partition(".")[0] == typed.partition(".")[0].lower()]
    if likely := [key for key in same_ending if key in same_section] or same_ending:
        return f"Did you mean {' or '.join(map(repr, likely))}?"
    return suggest(typed, same_section or known)


def _keys(section: type[BaseModel], prefix: str = "") -> Iterable[str]:
    for name, entry in section.model_fields.items():
        if isinstance(entry.default, BaseModel):
            yield from _keys(type(entry.default), f"{prefix}{name}.")
        else:
            yield prefix + name
