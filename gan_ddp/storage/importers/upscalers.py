"""Published upscalers and their discriminators: as nets of the zoo where it has them, and else as spandrel's."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from gan_ddp.config.registry import SPANDREL
from gan_ddp.errors import UserError, is_out_of_memory
from gan_ddp.models.translation import spandrel_nets
from gan_ddp.models.translation.image_sizes import round_up
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.importers import esrgan
from gan_ddp.storage.importers.esrgan import Found
from gan_ddp.storage.importers.model_file import ModelFile
from gan_ddp.storage.importers.nets import Unusable, reason_of
from gan_ddp.storage.importers.state_dicts import DISCRIMINATOR, state_in

_PATCH = 128


def read_upscaler(file: ModelFile) -> StoredModel | None:
    """None unless the file holds such a net. Of a discriminator's file, the generator is empty."""
    D, problem = None, None
    try:
        D = esrgan.discriminator(state_in(file.contents, DISCRIMINATOR))
    except Unusable as error:
        problem = str(error)
    try:
        G = _generator(file.contents)
    except Exception as error:  # spandrel checks little before it builds a net.
        if is_out_of_memory(error):
            raise
        raise UserError(f"Cannot use {file.path}: {reason_of(error)}{spandrel_hint()}") from error
    if G is None and D is None:
        if problem or any(key.endswith(("weight_u", "weight.0._u")) for key in state_in(file.contents)):
            raise UserError(
                f"{file.path} looks like a discriminator's file, and only those of Real-ESRGAN and ESRGAN can start D"
                f"{f': {problem}' if problem else '.'} Give the generator's file alone."
            )
        return None
    stored = _as_model(G) if G else None
    if D is None:
        return stored and replace(stored, discriminator_problem=problem)
    alone = _as_model(D._replace(args=D.args | {"scale": 4}))
    beside = {"name": D.name, "args": {key: value for key, value in D.args.items() if key != "channels"}}
    alone = StoredModel(alone.description.model_copy(update={"discriminator": beside}), {}, D.state)
    return with_discriminator(stored, alone) if stored else alone


def with_discriminator(model: StoredModel, other: StoredModel) -> StoredModel:
    """`model`, with the D of a discriminator's file in place of any that it has."""
    description = model.description.model_copy(update={"discriminator": other.description.discriminator})
    return replace(model, description=description, discriminator=other.discriminator, discriminator_problem=None)


def spandrel_hint() -> str:
    return (
        ""
        if find_spec("spandrel")
        else (
            " Upscalers other than a plain ESRGAN or Compact need the 'spandrel' extra. "
            "In the gan_ddp checkout, run: pip install '.[spandrel]'"
        )
    )


def _generator(contents: Any) -> Found | None:
    state = state_in(contents)
    try:
        found = esrgan.rrdb_net(state) or esrgan.compact_net(state)
    except Unusable as misfit:  # It may be a relative, such as ESRGAN+. If not, we know the cause better.
        try:
            if relative := _by_spandrel(state):
                return relative
        except Exception as error:
            raise misfit from error
        raise
    # Some nets have a part of their own that is called `generator`.
    return found or _by_spandrel(state) or _by_spandrel(state_in(contents, ("params_ema", "params")))


def _by_spandrel(state: dict[str, Any]) -> Found | None:
    if not (state and find_spec("spandrel")) or (descriptor := spandrel_nets.read(state)) is None:
        return None
    if descriptor.purpose == "Inpainting":
        raise Unusable(f"it is {descriptor.architecture.name}, which needs a mask beside each image. Give an upscaler.")
    name, args = spandrel_nets.name_and_arguments(descriptor)
    args |= {"channels": descriptor.output_channels, "input_channels": descriptor.input_channels}
    return Found(SPANDREL + name, args, spandrel_nets.from_published(descriptor.model.state_dict()))


def _as_model(net: Found) -> StoredModel:
    args = dict(net.args)
    channels, scale = args.pop("channels"), args["scale"]
    inputs, side = args.pop("input_channels", channels), round_up(_PATCH, 8 * scale)
    description = Description(
        name=net.name,
        args=args,
        resolution=side,
        channels=channels,
        class_names=[],
        item_shape=(channels, side, side),
        is_images=True,
        fit="crop",
        step=0,
        task={"name": "upscale", "scale": scale, "backbone": "vgg16"},  # So that its perceptual score is LPIPS.
        input_shape=(inputs, side // scale, side // scale),
    )
    return StoredModel(description, net.state)
