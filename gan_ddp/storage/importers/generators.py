"""The checkpoints of NVIDIA's, R3GAN's and rosinality's trainers, as models of the zoo."""

from collections.abc import Mapping
from typing import Any

from gan_ddp.errors import UserError
from gan_ddp.storage.description import StoredModel
from gan_ddp.storage.importers import nvidia, r3gan, rosinality
from gan_ddp.storage.importers.model_file import ModelFile
from gan_ddp.storage.importers.nets import ForeignNet, Unusable, reason_of


def read_foreign(file: ModelFile) -> StoredModel | None:
    """None if the file is of none of these formats, and is not a pickle either."""
    try:
        return (_of_pickle if file.is_pickle else _of_state_dicts)(file.contents, file.path.stat().st_size)
    except Exception as error:  # Any value may stand where a tensor or a module should.
        raise UserError(f"Cannot use {file.path}: {reason_of(error)}") from error


def _of_pickle(loaded: Any, size: int) -> StoredModel:
    entries = loaded if isinstance(loaded, Mapping) else {"G": loaded}
    G, D, augment = (
        ForeignNet.of_module(module, size)
        for module in (entries.get("G_ema") or entries.get("G"), entries.get("D"), entries.get("augment_pipe"))
    )
    if G.has("Model."):
        return r3gan.read(G, D)
    if G.has("synthesis."):
        return nvidia.read(G, D, augment.tensors.get("p"))
    raise Unusable("it holds no generator of NVIDIA's StyleGAN2 or StyleGAN3, or of R3GAN, as 'G_ema' or 'G'.")


def _of_state_dicts(loaded: Any, size: int) -> StoredModel | None:
    if not isinstance(loaded, Mapping):
        return None
    G, D = (
        ForeignNet.of_state_dict(state, size)
        for state in (loaded.get("g_ema") or loaded.get("g") or loaded, loaded.get("d"))
    )
    return rosinality.read(G, D, loaded.get("latent_avg"), loaded.get("ada_aug_p")) if G.has("style.") else None
