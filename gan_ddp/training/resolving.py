"""What a launch's configuration takes from the run that it resumes, or from the model that it starts from."""

import math
import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from gan_ddp import console
from gan_ddp.config.loading import Inherited, Request
from gan_ddp.config.recipes import DEFAULT_RECIPE, list_recipes, read_recipe
from gan_ddp.config.registry import SPANDREL, import_paths, is_import_path
from gan_ddp.config.schema import ROLES, Config, ModelConfig, sides
from gan_ddp.config.stored import flatten, to_plain
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, listing
from gan_ddp.models.registry import IMPLIED
from gan_ddp.models.translation.image_sizes import round_up
from gan_ddp.storage.description import Description, StoredModel, require_trust
from gan_ddp.storage.importers.esrgan import VGG_SIDE
from gan_ddp.storage.loading import read_start
from gan_ddp.storage.runs.checkpoint_file import read_header
from gan_ddp.storage.runs.folder import folder_of
from gan_ddp.storage.runs.resuming import without_launch_keys
from gan_ddp.strategies.registry import joins_a_run
from gan_ddp.tasks import TASKS

_SHAPE = ("resolution", "channels", "input_channels", "conditional", "condition", "sample_rate", "segment")
_SHAPING = ("name", "scale", "latent_dim", "mel")  # A built-in task's other arguments are the recipe's to choose.
_LONGEST_WARM_UP, _WARM_UP_SHARE = 1000, 0.1


def resolve(config: Config, world: Group, own_nets: Collection[str] = (), own_task: bool = False) -> Config:
    """All ranks call this. Only the leader looks at files, and nothing is written."""
    world.together(lambda: _check_file_names(config))
    request = replace(Request.of(config), has_own_nets=bool(set(own_nets) & set(ROLES)), has_own_task=own_task)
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
            "run": {key: value for key, value in stored["run"].items() if key in ("init_from", "freeze")},
            "model": stored["model"],
            "task": task,
            "data": shape,
            "train": {key: stored["train"].get(key, 0) for key in ("pretrain_steps", "d_warmup_steps")},
        }
        recipe = resumed.run.recorded_recipe
        config = request.resolve(Inherited(recipe if recipe in list_recipes() else None, [followed]))
    elif request.has_own_nets or request.has_own_task:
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
        "data.condition",
        "train.channels_last",
        "eval.features",
        "run.",
        "optim.",
        *IMPLIED,
    )
    kept = [
        f"{key}={value}"
        for key, value in resumed.items()
        if value != asked.get(key)
        and not (asked.get(key) in (None, "auto", []) and any(each in key for each in filled_in))
    ]
    if kept:
        console.say(f"The run keeps its own {listing(kept)}. An override changes a setting.")


def _of_model(config: Config, request: Request, own_generator: bool) -> Inherited:
    if config.run.init_from is None:
        return Inherited()
    try:
        stored = read_start(config.run.init_from)
    except UserError:
        if joins_a_run(config.strategy):  # It gets its weights from the server.
            return Inherited()
        raise
    model, inherited = stored.description, Inherited(has_generator=bool(stored.generator))
    if not stored.generator:
        recipe = None if request.recipe or request.file is not None or own_generator else model.recipe or "real_esrgan"
        inherited = replace(inherited, recipe=recipe, settings=[{"model": {"discriminator": model.discriminator}}])
    elif not (model.supplied or own_generator):
        inherited = _follow(model, config, request)
    if inherited.settings:
        recipe = f", and the recipe {inherited.recipe}" if inherited.recipe else ""
        console.say(f"The nets and their size follow from {config.run.init_from}{recipe}, unless you have set them.")
    for defaults in (partial(_keeping_latents, own_generator=own_generator), _fitted_to):
        inherited = replace(inherited, settings=[*inherited.settings, defaults(stored, request.resolve(inherited))])
    return inherited


def _keeping_latents(stored: StoredModel, config: Config, own_generator: bool) -> dict[str, Any]:
    """Other models were trained on a published VAE's codes. With other arguments, those are lost anyway."""
    model, net = stored.description, config.model.of("generator")
    is_same = own_generator or (net.name, net.args | {"published": None}) == (
        model.name,
        model.args | {"published": None},
    )
    if model.name != "autoencoder_kl" or model.args.get("published") is None or not is_same:
        return {}
    # Where D has to warm up, the decoder goes first: a launch of a few minutes would otherwise leave it as it was.
    alone = {"train": {"pretrain_steps": _warm_up(config.train.steps)}} if stored.discriminator is None else {}
    return {"run": {"freeze": ["generator.encoder"]}, "data": {"channels": model.channels}, **alone}


def _warm_up(steps: int) -> int:
    return min(math.ceil(_WARM_UP_SHARE * steps), steps // 2, _LONGEST_WARM_UP)


def _fitted_to(stored: StoredModel, config: Config) -> dict[str, Any]:
    """Defaults that depend on the rest of the configuration."""
    settings: dict[str, Any] = {}
    is_adversarial = config.task.arguments.get("adversarial") != 0 and config.loss.terms.get("adversarial") != 0
    if stored.discriminator is None and is_adversarial:  # A random D's gradients would spoil what G has learnt.
        settings["train"] = {"d_warmup_steps": _warm_up(max(config.train.steps - config.train.pretrain_steps, 0))}
    if _is_published_upscaler(model := stored.description) and config.task.name == "upscale":
        is_vgg = (model.discriminator or {}).get("args", {}).get("discriminator") == "vgg"
        multiple = 24 if config.task.arguments.get("scale") == 3 else 8
        size = [round_up(side, multiple) for side in sides(config.data.resolution)]
        settings["data"] = {"resolution": VGG_SIDE if is_vgg and stored.discriminator else size}
    return settings


def _is_published_upscaler(model: Description) -> bool:
    """Its file says nothing of a patch size, or of a D that it does not hold."""
    return model.task["name"] == "upscale" and not model.step


def _as_config(model: Description) -> dict[str, Any]:
    """Grey nets leave the channels to the data, and classes are kept if it has any: no photo is refused or greyed."""
    data = {
        "resolution": model.resolution,
        "channels": 3 if model.channels == 3 else None,
        "input_channels": 3 if model.args.get("input_channels") == 3 else None,
        "conditional": None if model.class_names else False,
        **model.data_keys,
    }
    if _is_published_upscaler(model):
        del data["resolution"]

    def section(name: str, args: dict[str, Any]) -> dict[str, Any]:
        implied = () if model.task["name"] == "generate" else IMPLIED
        return {"name": name, "args": {key: value for key, value in args.items() if key not in implied}}

    return {
        "generator": section(model.name, model.args),
        "discriminator": model.discriminator and section(**model.discriminator),
        "task": model.task,
        "data": data,
    }


def _follow(model: Description, config: Config, request: Request) -> Inherited:
    """A user who chose a recipe or a model keeps it, and only the same model takes the stored one's arguments.

    A recipe for upscaling suits any upscaler, so it takes that one in place of its own G.
    """
    stored, recipe, name, task = _as_config(model), _recipe_for(model), model.name, model.task
    is_dcgan = name == ModelConfig().name  # Which a user's file implies, as does the default recipe for other nets.
    names_others = request.recipe is not None and not (is_dcgan and request.recipe == DEFAULT_RECIPE)
    names_a_net = request.sets("model.name") or config.model.names("generator")
    chosen = names_others or names_a_net or (is_dcgan and request.file is not None)
    is_another = name != config.model.of("generator").name
    if chosen and is_another and (names_a_net or not task["name"] == config.task.name == "upscale"):
        return Inherited()
    if is_another or not chosen:
        require_trust(name, config.run.trust_code)

    data = stored["data"]
    own, beside = stored["generator"], stored["discriminator"]
    is_guest = (name.startswith(SPANDREL) and not request.sets("model.name")) or (chosen and is_another)
    if is_guest or (beside and is_import_path(name)) or config.model.names("generator"):  # It may give only G.
        settings = [{"model": {"generator": own}, "data": data}]
        beside = beside or (own if is_guest and model.step else None)
    elif _is_published_upscaler(model):
        settings = [{"model": own, "data": data}]
    else:  # The recipe's arguments go first: one that the model lacks had its default.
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
    if model.name.startswith(SPANDREL):
        return "compact"
    if model.name == "esrgan" and (model.discriminator or {}).get("args", {}).get("discriminator") == "unet":
        return "real_esrgan"
    named = (recipe for recipe in list_recipes() if read_recipe(recipe)["model"]["name"] == model.name)
    return model.name if model.name in list_recipes() else next(named, None)
