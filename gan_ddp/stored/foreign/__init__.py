"""Other trainers' checkpoints, as models of the zoo. No code from a file is ever run."""

from collections.abc import Mapping
from pathlib import Path

from gan_ddp.errors import UserError
from gan_ddp.stored.description import StoredModel
from gan_ddp.stored.foreign import nvidia, r3gan, rosinality
from gan_ddp.stored.foreign.nets import ForeignNet, Unusable, reason_of
from gan_ddp.stored.foreign.unpickling import is_archive, is_plain_pickle, load_pickle, load_torch

__all__ = ["is_archive", "read_foreign"]


def read_foreign(path: Path) -> StoredModel | None:
    """None if the file is of none of these formats, and is not a pickle either."""
    try:
        return _read_pickle(path) if is_plain_pickle(path) else _read_torch(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # Any value may stand where a tensor or a module should.
        raise UserError(f"Cannot use {path}: {reason_of(error)}") from error


def _read_pickle(path: Path) -> StoredModel:
    loaded, size = load_pickle(path), path.stat().st_size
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


def _read_torch(path: Path) -> StoredModel | None:
    if not isinstance(loaded := load_torch(path), Mapping):
        return None
    G, D = (
        ForeignNet.of_state_dict(state, path.stat().st_size)
        for state in (loaded.get("g_ema") or loaded.get("g") or loaded, loaded.get("d"))
    )
    return rosinality.read(G, D, loaded.get("latent_avg"), loaded.get("ada_aug_p")) if G.has("style.") else None
