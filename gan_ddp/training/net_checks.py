"""What can be seen to be wrong with a net without running it."""

from collections.abc import Collection, Mapping

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from gan_ddp import console
from gan_ddp.backend.torch_internals import BatchNorm
from gan_ddp.config.schema import ROLES, LossConfig
from gan_ddp.errors import UserError, listing, suggest
from gan_ddp.models.soundness import require_finite
from gan_ddp.strategies.tensors import trained_parameters
from gan_ddp.tasks.task import Task

_TAKEN = ("g", "d", "objective", "pretraining")  # The logs, the checkpoint and the task use these for other things.


def check_names(nets: Collection[str], task: Task) -> None:
    for name in nets:
        if not (isinstance(name, str) and name.isidentifier()) or name in _TAKEN:
            raise UserError(f"A net cannot be called {name!r}. Give it a name such as 'critic'.")
    known = [*ROLES, "pretraining", *nets]
    for method in (each for each in dir(type(task)) if each.endswith("_terms") and not each.startswith("_")):
        # A misspelt name would leave its net frozen. With no frozen net, the method is some helper.
        idle = [name for name in nets if not hasattr(task, f"{name}_terms")]
        if idle and method.removesuffix("_terms") not in known:
            raise UserError(
                f"{type(task).__name__}.{method} is for no net of this run. "
                f"{suggest(method.removesuffix('_terms'), idle)} If it trains none, begin its name with an underscore."
            )


def check_nets(nets: Mapping[str, nn.Module], trained: Collection[str], task: Task) -> None:
    owners, held = dict[int, str](), set(map(id, task.parameters()))
    for name, net in nets.items():
        if not isinstance(net, nn.Module) or isinstance(net, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UserError(f"The {name} must be a bare nn.Module, and is a {type(net).__name__}. We do the wrapping.")
        if name in trained and not trained_parameters(net):
            raise UserError(f"The {name} has no weights to train. If they are frozen, call its requires_grad_(True).")
        if name in trained and any(isinstance(layer, nn.SyncBatchNorm) for layer in net.modules()):
            raise UserError(
                f"The {name} has nn.SyncBatchNorm, which hangs when one rank samples alone. "
                "Use plain batch norm, which train.sync_batchnorm synchronises."
            )
        if name not in ROLES:
            refuse_lazy_layers(net, f"Only G and D may have lazy layers, and the {name} has")
        for weight in net.parameters():
            if name not in ROLES and id(weight) in held:
                raise UserError(f"The task holds the {name} itself. Let it use scene.nets['{name}'] instead.")
            if (owner := owners.setdefault(id(weight), name)) != name and not {owner, name} <= {*ROLES}:
                raise UserError(f"The {name} shares weights with the {owner}. Pass a copy.deepcopy of it.")
        require_finite(net, f"the {name}")


def check_combination(loss: LossConfig, discriminator: nn.Module, is_zoo: bool) -> None:
    penalties = {entry.name for entry in loss.regularizers.values()}
    spectral = any(is_parametrized(layer) for layer in discriminator.modules())
    if loss.name == "wasserstein" and is_zoo and not (spectral or penalties - {"path_length", "feature_matching"}):
        raise UserError(
            "The wasserstein loss diverges unless D's slope is bounded. "
            "Add loss.regularizers.gradient_penalty.weight=10, or use a model with spectral norm."
        )
    if "gradient_penalty" in penalties and any(isinstance(layer, BatchNorm) for layer in discriminator.modules()):
        console.warn("D has batch norm, so the gradient penalty bounds the slope of whole batches, not of each sample.")


def refuse_lazy_layers(part: nn.Module, problem: str) -> None:
    if names := lazy_names(part):
        raise UserError(f"{problem}: {listing(names)}. Use layers with given sizes, such as nn.Linear.")


def lazy_names(part: nn.Module) -> list[str]:
    return [name for name, each in [*part.named_parameters(), *part.named_buffers()] if nn.parameter.is_lazy(each)]
