"""What a launch's configuration takes from the run that it resumes, or from the model that it starts from."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gan_ddp import console
from gan_ddp.config.interpolation import escaped
from gan_ddp.config.loading import Precedent, Request
from gan_ddp.config.recipes import DEFAULT_RECIPE, list_recipes
from gan_ddp.config.registry import import_paths, is_import_path
from gan_ddp.config.schema import Config, ModelConfig
from gan_ddp.config.stored import flatten, put_references, to_plain
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, listing
from gan_ddp.models.registry import IMPLIED, MODELS
from gan_ddp.runs.checkpoint_file import read_checkpoint, read_newest
from gan_ddp.runs.resuming import without_launch_keys
from gan_ddp.stored.description import Description, require_trust
from gan_ddp.stored.loading import read_model
from gan_ddp.tasks import TASKS

_SHAPING = ("name", "scale", "latent_dim")  # A built-in task's other arguments are the recipe's to choose.


def settle(config: Config, world: Group, own_generator: bool = False, own_discriminator: bool = False) -> Config:
    """All ranks call this. Only the leader looks at files, and nothing is written."""
    world.together(lambda: _check_file_names(config))
    request: Request | None = config._request
    if request is None or request.resolve() != config:  # It was made or changed in Python, so all of it is the user's.
        values = put_references(escaped(config.model_dump(mode="json", exclude_unset=True)), config)
        request = Request(None, values, [], config.run.dir)
    run_dir = put_references({"run": {"dir": escaped(config.run.dir)}}, config)
    request = replace(request, overrides=[*request.overrides, run_dir])
    precedent = world.on_leader(lambda: _of_run(config, request) or _of_model(config, request, own_generator))
    if (own_generator or own_discriminator) and config.run.recorded_recipe == DEFAULT_RECIPE:
        # Its nets work only as a pair.
        precedent = replace(precedent, settings=[{"model": {"name": ModelConfig().name}}, *precedent.settings])
    return world.together(lambda: request.resolve(precedent))


def _check_file_names(config: Config) -> None:
    for name in (config.run.dir, config.run.init_from, config.data.source, config.data.inputs, config.data.cache_dir):
        try:
            os.fsencode(name or "")
        except UnicodeEncodeError:
            raise UserError(f"This locale cannot spell the path '{name}'. Set PYTHONUTF8=1.") from None


def _of_run(config: Config, request: Request) -> Precedent | None:
    """A run goes on with the values that it has, whatever today's recipes and defaults say."""
    if (stored := _stored_config(Path(config.run.dir).expanduser())) is None:
        return None
    if _is_of_another_recipe(stored, request.recipe, config):
        return Precedent()  # All of it is then a change, to be taken or refused.
    precedent = Precedent(settings=[without_launch_keys(stored)], is_whole=True)
    resumed = request.resolve(precedent)
    for path in sorted(import_paths(resumed) - import_paths(config)):
        require_trust(path, config.run.trust_code)
    if resumed.run.init_from is not None:  # What followed from that model is no override of the user's.
        followed = _follow(stored, resumed.run.recorded_recipe, config, request)
        config = request.resolve(
            replace(followed, settings=[{"run": {"init_from": stored["run"]["init_from"]}}, *followed.settings])
        )
    if config.run.recorded_recipe == resumed.run.recorded_recipe:
        _say_what_is_kept(flatten(to_plain(config)), flatten(to_plain(resumed)))
    return precedent


def _stored_config(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, UserError):  # Opening the folder reports all that is wrong with it.
        if newest := read_newest(folder, partial(read_checkpoint, device="meta")).state:
            return newest["config"]
    return None


def _is_of_another_recipe(stored: dict[str, Any], named: str | None, config: Config) -> bool:
    if recorded := stored["run"].get("recorded_recipe"):
        return named not in (None, recorded)
    return named not in (None, DEFAULT_RECIPE) and not _same_nets(stored["model"]["name"], config.model.name)


def _say_what_is_kept(asked: dict[str, Any], resumed: dict[str, Any]) -> None:
    """An override that is left out, or a recipe that has changed, would otherwise go unnoticed."""
    settled = ("data.channels", "data.reading", "run.", *(f"model.args.{name}" for name in IMPLIED))
    kept = [
        f"{key}={value}"
        for key, value in resumed.items()
        if value != asked.get(key)
        and (key, asked.get(key)) != ("eval.features", "auto")
        and not (key.startswith(settled) and asked.get(key) is None)
    ]
    if kept:
        console.say(f"The run keeps its own {listing(kept)}. An override changes a setting.")


def _of_model(config: Config, request: Request, own_generator: bool) -> Precedent:
    if config.run.init_from is None or own_generator:
        return Precedent()
    try:
        model = read_model(config.run.init_from).description
    except UserError:
        if config.strategy.arguments.get("role") == "worker":  # It gets its weights from the server.
            return Precedent()
        raise
    precedent = Precedent() if model.supplied else _follow(_as_config(model), _recipe_for(model), config, request)
    if precedent.settings:
        recipe = f", and the recipe {precedent.recipe}" if precedent.recipe else ""
        console.say(f"The nets and their size follow from {config.run.init_from}{recipe}, unless you have set them.")
    return precedent


def _as_config(model: Description) -> dict[str, Any]:
    """Grey nets leave the channels to the data, and classes are kept if it has any: no photo is refused or greyed."""
    data = {
        "resolution": model.resolution,
        "channels": 3 if model.channels == 3 else None,
        "input_channels": 3 if model.args.get("input_channels") == 3 else None,
        "conditional": None if model.class_names else False,
    }
    args = {key: value for key, value in model.args.items() if key not in IMPLIED or model.task["name"] == "generate"}
    return {"model": {"name": model.name, "args": args}, "task": model.task, "data": data}


def _follow(stored: dict[str, Any], recipe: str | None, config: Config, request: Request) -> Precedent:
    """A user who chose a recipe or a model keeps it, and only the same model takes the stored one's arguments."""
    name, task = stored["model"]["name"], stored.get("task", {"name": "generate"})
    is_dcgan = name == ModelConfig().name  # Which a file implies, and which the default recipe had in version 0.1.0.
    names_others = request.recipe is not None and not (is_dcgan and request.recipe == DEFAULT_RECIPE)
    if chosen := names_others or request.sets("model.name") or (is_dcgan and request.file is not None):
        if not _same_nets(name, config.model.name):
            return Precedent()
        name = config.model.name
    else:
        require_trust(name, config.run.trust_code)

    data = {key: stored["data"].get(key) for key in ("resolution", "channels", "input_channels", "conditional")}
    # The recipe's arguments go first: one that the model lacks had its default.
    settings = [{"model": {"name": name, "args": {}}}, {"model": {"args": stored["model"]["args"]}, "data": data}]
    if task["name"] == config.task.name or not (chosen or request.sets("task.name")):
        if task["name"] in TASKS.names():
            settings.append({"task": {key: task[key] for key in _SHAPING if key in task}})
        elif is_import_path(task["name"]):
            require_trust(task["name"], config.run.trust_code or task["name"] == config.task.name)
            settings.append({"task": task})
    return Precedent(recipe=recipe if recipe in list_recipes() and not chosen else None, settings=settings)


def _recipe_for(model: Description) -> str | None:
    """The one that trained it, or else the one named after its nets."""
    if model.recipe is not None:
        return model.recipe
    if model.name == "dcgan":  # Version 0.1.0 fine-tuned these with no recipe named.
        return DEFAULT_RECIPE
    return next((recipe for recipe in list_recipes() if _same_nets(recipe, model.name)), None)


def _same_nets(first: str, second: str) -> bool:
    return first == second or ({first, second} <= set(MODELS.names()) and MODELS.find(first) is MODELS.find(second))
