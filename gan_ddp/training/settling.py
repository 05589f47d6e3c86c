"""What a launch's configuration takes from the run that it resumes, or from the model that it starts from."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gan_ddp import console
from gan_ddp.config.editions import upgraded
from gan_ddp.config.interpolation import escaped
from gan_ddp.config.loading import Precedent, Request
from gan_ddp.config.recipes import DEFAULT_RECIPE, list_recipes
from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import Config, ModelConfig
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.models.registry import IMPLIED, MODELS
from gan_ddp.runs.checkpoint_file import list_checkpoints, read_checkpoint
from gan_ddp.stored.description import Description, require_trust
from gan_ddp.stored.loading import read_model
from gan_ddp.tasks import TASKS

_SHAPING = ("name", "scale", "latent_dim")  # A built-in task's other arguments are the recipe's to choose.


def settle(config: Config, world: Group, own_generator: bool = False, own_discriminator: bool = False) -> Config:
    """All ranks call this. Only the leader looks at files, and nothing is written."""
    world.together(lambda: _check_file_names(config))
    request: Request | None = config._request
    if request is None or request.resolve() != config:  # It was made or changed in Python, so all of it is the user's.
        request = Request(None, escaped(config.model_dump(exclude_unset=True)), [], config.run.dir)
    precedent = world.on_leader(lambda: _find_precedent(config, request, own_generator))
    if (own_generator or own_discriminator) and config.run.recorded_recipe == DEFAULT_RECIPE:
        # Its nets work only as a pair.
        precedent = replace(precedent, settings=[{"model": {"name": ModelConfig().name}}, *precedent.settings])
    same_folder = {"run": {"dir": escaped(config.run.dir)}}
    return replace(request, overrides=[*request.overrides, same_folder]).resolve(precedent)


def _check_file_names(config: Config) -> None:
    for name in (config.run.dir, config.run.init_from, config.data.source, config.data.inputs, config.data.cache_dir):
        try:
            os.fsencode(name or "")
        except UnicodeEncodeError:
            raise UserError(f"This locale cannot spell the path '{name}'. Set PYTHONUTF8=1.") from None


def _find_precedent(config: Config, request: Request, own_generator: bool) -> Precedent:
    if (begun := _stored_config(Path(config.run.dir).expanduser())) is not None:
        run = begun["run"]
        if run["edition"] == 1 or run["init_from"] is None or own_generator:
            return Precedent(run["edition"])
        # What followed from the model is in the run's own configuration, so the model may be gone.
        own = _follow(begun, run["recorded_recipe"], config, request)
        return Precedent(run["edition"], own.recipe, [*own.settings, escaped({"run": {"init_from": run["init_from"]}})])
    if config.run.init_from is None or own_generator or config.run.edition == 1:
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


def _stored_config(folder: Path) -> dict[str, Any] | None:
    """Any sound checkpoint will do, as what is taken from it stays the same throughout a run."""
    with suppress(OSError):  # Opening the folder reports all that is wrong with it.
        for path in [*reversed(list_checkpoints(folder)), folder / "checkpoints" / "best.pt"]:
            with suppress(UserError):
                return upgraded(read_checkpoint(path, device="meta")["config"])
    return None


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
    name, task = stored["model"]["name"], stored["task"]
    is_dcgan = name == ModelConfig().name  # Which a file implies, and which the default recipe had in version 0.1.0.
    names_others = request.recipe is not None and not (is_dcgan and request.recipe == DEFAULT_RECIPE)
    if chosen := names_others or request.sets("model.name") or (is_dcgan and request.file is not None):
        if not _same_nets(name, config.model.name):
            return Precedent()
        name = config.model.name
    else:
        require_trust(name, config.run.trust_code)

    data = {key: stored["data"][key] for key in ("resolution", "channels", "input_channels", "conditional")}
    # The recipe's arguments go first: one that the model lacks had its default.
    settings = [{"model": {"name": name, "args": {}}}, {"model": {"args": stored["model"]["args"]}, "data": data}]
    if task["name"] == config.task.name or not (chosen or request.sets("task.name")):
        if task["name"] in TASKS.names():
            settings.append({"task": {key: task[key] for key in _SHAPING if key in task}})
        elif is_import_path(task["name"]):
            require_trust(task["name"], config.run.trust_code or task["name"] == config.task.name)
            settings.append({"task": task})
    return Precedent(recipe=recipe if recipe in list_recipes() and not chosen else None, settings=escaped(settings))


def _recipe_for(model: Description) -> str | None:
    """The one that trained it, or else the one named after its nets."""
    if model.recipe is not None:
        return model.recipe
    if model.name == "dcgan":  # Version 0.1.0 fine-tuned these with no recipe named.
        return DEFAULT_RECIPE
    return next((recipe for recipe in list_recipes() if _same_nets(recipe, model.name)), None)


def _same_nets(first: str, second: str) -> bool:
    return first == second or ({first, second} <= set(MODELS.names()) and MODELS.find(first) is MODELS.find(second))
