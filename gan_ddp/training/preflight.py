"""A trial of the nets and the objective, so that what cannot work is refused before step 1."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrize import is_parametrized

from gan_ddp import console
from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import Config
from gan_ddp.data import TrainingSet, to_float
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.objectives.batch import Batch, Role
from gan_ddp.objectives.objective import Objective
from gan_ddp.strategies.tensors import trained_parameters
from gan_ddp.training.feed import Share
from gan_ddp.training.machine import Precision
from gan_ddp.training.phases import plan_phases


@dataclass(frozen=True)
class Findings:
    statistic_names: set[str]
    has_unused_parameters: set[Role]


def check_combination(config: Config, generator: nn.Module, discriminator: nn.Module) -> None:
    if any(isinstance(layer, nn.SyncBatchNorm) for net in (generator, discriminator) for layer in net.modules()):
        raise UserError(
            "The model has nn.SyncBatchNorm, which hangs when one rank samples alone. "
            "Use plain batch norm, and set train.sync_batchnorm=true."
        )
    penalties = {entry.name for entry in config.loss.regularizers.values()}
    spectral = any(is_parametrized(layer) for layer in discriminator.modules())
    bounded = spectral or penalties - {"path_length"} or is_import_path(config.model.name)
    if config.loss.name == "wasserstein" and not bounded:
        raise UserError(
            "The wasserstein loss diverges unless D's slope is bounded. "
            "Add loss.regularizers.gradient_penalty.weight=10, or use a model with spectral norm."
        )
    if "gradient_penalty" in penalties and any(isinstance(layer, _BatchNorm) for layer in discriminator.modules()):
        console.warn("D has batch norm, so the gradient penalty bounds the slope of whole batches, not of each sample.")


def try_out(
    config: Config,
    nets: dict[Role, nn.Module],
    objective: Objective,
    data: TrainingSet,
    share: Share,
    precision: Precision,
) -> Findings:
    """Run every phase once on a few samples. This spoils the buffers of `nets` and `objective`: pass spare ones."""
    generator, discriminator = nets["generator"], nets["discriminator"]
    size = min([2, *(rows.stop - rows.start for rows in share.micro_rows)])
    items, labels = data.fetch([index % len(data) for index in range(size)])
    reals = to_float(items).to(memory_format=torch.channels_last) if data.is_images else items
    reals = reals.to(precision.device, precision.dtype)
    latents = torch.randn(size, getattr(generator, "latent_dim")).to(reals)  # noqa: B009
    batch = Batch(reals, latents, labels.to(precision.device) if config.data.conditional else None)
    findings = Findings(set(), set())
    try:
        _check_shapes(generator, discriminator, batch)
        for phase in plan_phases(generator, discriminator, objective, d_steps=1, reuse_fakes=False):
            with precision.autocast():
                loss, statistics = phase.operation(batch)
            weights = list(trained_parameters(nets[phase.role]).values())
            if any(gradient is None for gradient in torch.autograd.grad(loss, weights, allow_unused=True)):
                findings.has_unused_parameters.add(phase.role)
            findings.statistic_names.update(statistics)
        findings.statistic_names.update(objective.advance_all(Group(device=precision.device), 1, 0.0))
    except UserError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"A trial step on {size} sample(s) of shape {data.item_shape} failed, so the model, the loss and the data "
            f"do not fit together. {type(error).__name__}: {error}"
        ) from error
    return findings


@torch.no_grad()
def _check_shapes(generator: nn.Module, discriminator: nn.Module, batch: Batch) -> None:
    fakes = generator(batch.latents, batch.labels)
    if fakes.shape != batch.reals.shape:
        raise UserError(
            f"The generator makes samples of shape {tuple(fakes.shape[1:])}, but the data's are "
            f"{tuple(batch.reals.shape[1:])}. Check data.resolution and data.channels."
        )
    if (logits := discriminator(fakes, batch.labels)).numel() != len(fakes):
        raise UserError(f"The discriminator must give one logit a sample, and gave shape {tuple(logits.shape)}.")
