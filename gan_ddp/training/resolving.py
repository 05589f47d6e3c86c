"""What a launch's configuration takes from the run that it resumes, or from the model that it starts from."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gan_ddp import console
from gan_ddp.config.loading import Inherited, Request
from gan_ddp.config.recipes import DEFAULT_RECIPE, list_recipes, read_recipe
from gan_ddp.config.registry import import_paths, is_import_path
from gan_ddp.config.schema import ROLES, Config, ModelConfig
from gan_ddp.config.stored import flatten, to_plain
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, listing
from gan_ddp.models.registry import IMPLIED
from gan_ddp.storage.description import Description, require_trust
from gan_ddp.storage.loading import read_model
from gan_ddp.storage.runs.checkpoint_file import read_header
from gan_ddp.storage.runs.folder import folder_of
from gan_ddp.storage.runs.resuming import without_launch_keys
from gan_ddp.strategies.registry import joins_a_run
from gan_ddp.tasks import TASKS

_SHAPE = ("resolution", "channels", "input_channels", "conditional")
_SHAPING = ("name", "scale", "latent_dim")  # A built-in task's other arguments are the recipe's to choose.


def resolve(config: Config, world: Group, own_nets: Collection[str] = ()) -> Config:
    """All ranks call this. Only the leader looks at files, and nothing is written."""
    world.together(lambda: _check_file_names(config))
    request = replace(Request.of(config), has_own_nets=bool(set(own_nets) & set(ROLES)))
    stored = world.on_leader(lambda: (read_header(folder_of(config)) or {}).get("config"))
    if stored is None:
        inherited = world.on_leader(lambda: _of_model(config, request, "generator" in own_nets))
        return world.together(lambda: request.resolve(inherited))
    if _is_of_another_recipe(stored, request.recipe, config):  # All of it is then a change, to be taken or refused.
        return world.together(request.resolve)
    return world.together(lambda: _resumed(stored, config, request))


def _check_file_names(config: Config) -> None:
    for name in (config.run.dir, config.run.init_from, config.data.source, config.data.inputs, config.data.cache_dir):
        try:
            os.fsencode(name or "")
        except UnicodeEncodeError:
            raise UserError(f"This locale cannot spell the path '{name}'. Set PYTHONUTF8=1.") from None


def _resumed(stored: dict[str, Any], config: Config, request: Request) -> Config:
    """A run goes on with the values that it has, whatever today's recipes and defaults say."""
    resumed = request.resolve(Inherited(settings=[without_launch_keys(stored)], is_whole=True))
    for path in sorted(import_paths(resumed) - import_paths(config)):
        require_trust(path, config.run.trust_code)
    if resumed.run.init_from is not None:  # What followed from that model is no override of the user's.
        shape = {key: value for key, value in stored["data"].items() if key in _SHAPE}
        task = {key: value for key, value in stored.get("task", {}).items() if key in _SHAPING}
        followed = {
            "run": {"init_from": stored["run"]["init_from"]},
            "model": stored["model"],
            "task": task,
            "data": shape,
        }
        recipe = resumed.run.recorded_recipe
        config = request.resolve(Inherited(recipe if recipe in list_recipes() else None, [followed]))
    elif request.has_own_nets:
        config = request.resolve()
    if config.run.recorded_recipe == resumed.run.recorded_recipe:
        _say_what_is_kept(flatten(to_plain(config)), flatten(to_plain(resumed)))
    return resumed


def _is_of_another_recipe(stored: dict[str, Any], named: str | None, config: Config) -> bool:
    if recorded := stored["run"].get("recorded_recipe"):
        return named not in (None, recorded)
    return named not in (None, DEFAULT_RECIPE) and stored["model"]["name"] != config.model.name


def _say_what_is_kept(asked: dict[str, Any], resumed: dict[str, Any]) -> None:
    """An override that is left out, or a recipe that has changed, would otherwise go unnoticed."""
    filled_in = (
        "data.channels",
        "data.conditional",
        "train.channels_last",
        "eval.features",
        "run.",
        "optim.",
        *IMPLIED,
    )
    kept = [
        f"{key}={value}"
        for key, value in resumed.items()
        if value != asked.get(key) and not (asked.get(key) in (None, "auto") and any(each in key for each in filled_in))
    ]
    if kept:
        console.say(f"The run keeps its own {listing(kept)}. An override changes a setting.")


def _of_model(config: Config, request: Request, own_generator: bool) -> Inherited:
    if config.run.init_from is None or own_generator:
        return Inherited()
    try:
        model = read_model(config.run.init_from).description
    except UserError:
        if joins_a_run(config.strategy):  # It gets its weights from the server.
            return Inherited()
        raise
    inherited = Inherited() if model.supplied else _follow(_as_config(model), _recipe_for(model), config, request)
    if inherited.settings:
        recipe = f", and the recipe {inherited.recipe}" if inherited.recipe else ""
        console.say(f"The nets and their size follow from {config.run.init_from}{recipe}, unless you have set them.")
    return inherited


def _as_config(model: Description) -> dict[str, Any]:
    """Grey nets leave the channels to the data, and classes are kept if it has any: no photo is refused or greyed."""
    data = {
        "resolution": model.resolution,
        "channels": 3 if model.channels == 3 else None,
        "input_channels": 3 if model.args.get("input_channels") == 3 else None,
        "conditional": None if model.class_names else False,
    }
    args = {key: value for key, value in model.args.items() if key not in IMPLIED or model.task["name"] == "generate"}
    return {
        "model": {"name": model.name, "args": args, "discriminator": model.discriminator},
        "task": model.task,
        "data": data,
    }


def _follow(stored: dict[str, Any], recipe: str | None, config: Config, request: Request) -> Inherited:
    """A user who chose a recipe or a model keeps it, and only the same model takes the stored one's arguments."""
    name, task = stored["model"]["name"], stored["task"]
    is_dcgan = name == ModelConfig().name  # Which a user's file implies, as does the default recipe for other nets.
    names_others = request.recipe is not None and not (is_dcgan and request.recipe == DEFAULT_RECIPE)
    names_others = names_others or request.sets("model.name") or config.model.names("generator")
    if chosen := names_others or (is_dcgan and request.file is not None):
        if name != config.model.of("generator").name:
            return Inherited()
    else:
        require_trust(name, config.run.trust_code)

    data = stored["data"]
    # The recipe's arguments go first: one that the model lacks had its default.
    own, beside = {"name": name, "args": stored["model"]["args"]}, stored["model"]["discriminator"]
    if (beside and is_import_path(name)) or config.model.names("generator"):  # It may give only G.
        settings = [{"model": {"generator": own}, "data": data}]
    else:
        settings = [{"model": {"name": name, "args": {}}}, {"model": own, "data": data}]
    if beside and not config.model.names("discriminator"):
        require_trust(beside["name"], config.run.trust_code)
        settings.append({"model": {"discriminator": beside}})
    if task["name"] == config.task.name or not (chosen or request.sets("task.name")):
        if task["name"] in TASKS.names():
            settings.append({"task": {key: task[key] for key in _SHAPING if key in task}})
        elif is_import_path(task["name"]):
            require_trust(task["name"], config.run.trust_code or task["name"] == config.task.name)
            settings.append({"task": task})
    return Inherited(recipe=recipe if recipe in list_recipes() and not chosen else None, settings=settings)


def _recipe_for(model: Description) -> str | None:
    """The one that trained it, or else the one named after its nets."""
    if model.recipe is not None:
        return model.recipe
    if model.name == ModelConfig().name:  # Its own recipe is for GPUs.
        return DEFAULT_RECIPE
    named = (recipe for recipe in list_recipes() if read_recipe(recipe)["model"]["name"] == model.name)
    return model.name if model.name in list_recipes() else next(named, None)
