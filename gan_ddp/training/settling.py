"""What a launch's configuration takes from the run that it resumes, or from the model that it starts from."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gan_ddp import console
from gan_ddp.config.interpolation import escaped
from gan_ddp.config.loading import Precedent, Request
from gan_ddp.config.recipes import DEFAULT_RECIPE, list_recipes, read_recipe
from gan_ddp.config.registry import import_paths, is_import_path
from gan_ddp.config.schema import ROLES, Config, ModelConfig
from gan_ddp.config.stored import flatten, put_references, to_plain
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, listing
from gan_ddp.models.registry import IMPLIED
from gan_ddp.runs.checkpoint_file import read_checkpoint, read_newest
from gan_ddp.runs.resuming import without_launch_keys
from gan_ddp.stored.description import Description, require_trust
from gan_ddp.stored.loading import read_model
from gan_ddp.tasks import TASKS

_SHAPING = ("name", "scale", "latent_dim")  # A built-in task's other arguments are the recipe's to choose.


def settle(config: Config, world: Group, own_nets: Collection[str] = ()) -> Config:
    """All ranks call this. Only the leader looks at files, and nothing is written."""
    world.together(lambda: _check_file_names(config))
    request = replace(Request.of(config), has_own_nets=bool(set(own_nets) & set(ROLES)))
    precedent = world.on_leader(lambda: _of_run(config, request) or _of_model(config, request, "generator" in own_nets))
    settled = world.together(lambda: request.resolve(precedent))
    if precedent.is_whole:
        for path in sorted(import_paths(settled) - import_paths(config)):
            require_trust(path, config.run.trust_code)
        if config.run.recorded_recipe == settled.run.recorded_recipe and settled.run.init_from is None:
            asked = request.resolve() if request.has_own_nets else config
            _say_what_is_kept(flatten(to_plain(asked)), flatten(to_plain(settled)))
    return settled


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
    return Precedent(settings=[without_launch_keys(stored)], is_whole=True)


def _stored_config(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, UserError):  # Opening the folder reports all that is wrong with it.
        if newest := read_newest(folder, partial(read_checkpoint, device="meta")).state:
            return newest["config"]
    return None


def _is_of_another_recipe(stored: dict[str, Any], named: str | None, config: Config) -> bool:
    if recorded := stored["run"].get("recorded_recipe"):
        return named not in (None, recorded)
    return named not in (None, DEFAULT_RECIPE) and stored["model"]["name"] != config.model.name


def _say_what_is_kept(asked: dict[str, Any], resumed: dict[str, Any]) -> None:
    """An override that is left out, or a recipe that has changed, would otherwise go unnoticed."""
    settled = ("data.channels", "train.channels_last", "run.", "optim.", *(f"args.{name}" for name in IMPLIED))
    kept = [
        f"{key}={value}"
        for key, value in resumed.items()
        if value != asked.get(key) and not (asked.get(key) is None and any(each in key for each in settled))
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
    return {"model": {"name": model.name, "args": args, "discriminator": model.discriminator}, "task": model.task, "data": data}


def _follow(stored: dict[str, Any], recipe: str | None, config: Config, request: Request) -> Precedent:
    """A user who chose a recipe or a model keeps it, and only the same model takes the stored one's arguments."""
    name, task = stored["model"]["name"], stored["task"]
    is_dcgan = name == ModelConfig().name  # Which a file implies, and which the default recipe had in version 0.1.0.
    names_others = request.recipe is not None and not (is_dcgan and request.recipe == DEFAULT_RECIPE)
    names_others = names_others or request.sets("model.name") or config.model.generator is not None
    if chosen := names_others or (is_dcgan and request.file is not None):
        if name != config.model.of("generator").name:
            return Precedent()
    else:
        require_trust(name, config.run.trust_code)

    data = {key: stored["data"][key] for key in ("resolution", "channels", "input_channels", "conditional")}
    # The recipe's arguments go first: one that the model lacks had its default.
    own, beside = {"name": name, "args": stored["model"]["args"]}, stored["model"]["discriminator"]
    if beside or config.model.generator:
        settings = [{"model": {"generator": own}, "data": data}]
    else:
        settings = [{"model": {"name": name, "args": {}}}, {"model": own, "data": data}]
    if beside and config.model.discriminator is None:
        require_trust(beside["name"], config.run.trust_code)
        settings.append({"model": {"discriminator": beside}})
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
    named = (recipe for recipe in list_recipes() if read_recipe(recipe)["model"]["name"] == model.name)
    return model.name if model.name in list_recipes() else next(named, None)
