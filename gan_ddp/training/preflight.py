"""A trial of the nets and the objective, so that what cannot work is refused before step 1."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from gan_ddp import console
from gan_ddp.config.schema import LossConfig, TrainConfig
from gan_ddp.contracts import Role
from gan_ddp.data import Samples
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.models import blurring
from gan_ddp.objectives.batch import Batch
from gan_ddp.objectives.objective import Objective
from gan_ddp.objectives.task import Task, split_output
from gan_ddp.strategies.anatomy import Anatomy, surveying
from gan_ddp.strategies.tensors import trained_parameters
from gan_ddp.torch_internals import BatchNorm
from gan_ddp.training.machine import Precision, contiguous_inputs
from gan_ddp.training.trainer import Phase, plan_phases

_LAYOUT_COMPLAINT = re.compile("view size is not compatible|contiguous|stride", re.IGNORECASE)


@dataclass
class Findings:
    channels_last: bool = True
    takes_batch_means: bool = False
    statistic_names: set[str] = field(default_factory=set)
    has_unused_parameters: set[Role] = field(default_factory=set)
    task_metrics: list[str] = field(default_factory=list)
    blurs: list[blurring.Call] = field(default_factory=list)
    anatomies: dict[Role, Anatomy] = field(default_factory=dict)


def check_nets(nets: dict[Role, nn.Module]) -> None:
    """Those that a caller supplied."""
    for role, net in nets.items():
        if not isinstance(net, nn.Module) or isinstance(net, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UserError(f"The {role} must be a bare nn.Module, and is a {type(net).__name__}. We do the wrapping.")
        if not trained_parameters(net):
            raise UserError(f"The {role} has no weights to train. If they are frozen, call its requires_grad_(True).")


def check_combination(loss: LossConfig, generator: nn.Module, discriminator: nn.Module, is_zoo: bool) -> None:
    if any(isinstance(layer, nn.SyncBatchNorm) for net in (generator, discriminator) for layer in net.modules()):
        raise UserError(
            "The model has nn.SyncBatchNorm, which hangs when one rank samples alone. "
            "Use plain batch norm, and set train.sync_batchnorm=true."
        )
    penalties = {entry.name for entry in loss.regularizers.values()}
    spectral = any(is_parametrized(layer) for layer in discriminator.modules())
    if loss.name == "wasserstein" and is_zoo and not (spectral or penalties - {"path_length", "feature_matching"}):
        raise UserError(
            "The wasserstein loss diverges unless D's slope is bounded. "
            "Add loss.regularizers.gradient_penalty.weight=10, or use a model with spectral norm."
        )
    if "gradient_penalty" in penalties and any(isinstance(layer, BatchNorm) for layer in discriminator.modules()):
        console.warn("D has batch norm, so the gradient penalty bounds the slope of whole batches, not of each sample.")


def try_out(
    nets: dict[Role, nn.Module],
    objective: Objective,
    samples: Samples,
    conditional: bool,
    precision: Precision,
    config: TrainConfig,
    survey: bool = False,
) -> Findings:
    """Run every phase once on a few samples. This spoils the buffers of `nets` and `objective`: pass spare ones."""
    channels_last = config.channels_last
    items, labels, inputs = samples.for_nets(precision.device, precision.dtype)
    findings = Findings(channels_last)

    class WatchedBatch(Batch):
        def mean(self, values: Tensor) -> Tensor:
            findings.takes_batch_means = True
            return super().mean(values)

    batch = WatchedBatch(items, labels=labels if conditional else None, condition=inputs)
    try:
        with ExitStack() as stack:
            for net in nets.values():
                precision.place(net, channels_last)
                if not channels_last:
                    stack.enter_context(contiguous_inputs(net))
            findings.blurs = stack.enter_context(blurring.recording())
            phases = plan_phases(
                nets["generator"], nets["discriminator"], objective, config.model_copy(update={"d_steps": 1})
            )
            generator, task = nets["generator"], objective.task
            _check_task(task, generator, task.prepare(generator, replace(batch)), findings)
            findings.anatomies = {role: Anatomy() for role in nets if survey}
            _run_phases(phases, nets, objective, batch, precision, findings)
            return findings
    except UserError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        # A net that calls `view` on images or feature maps works only in the ordinary layout.
        if channels_last and _LAYOUT_COMPLAINT.search(str(error)):
            config = config.model_copy(update={"channels_last": False})
            return try_out(nets, objective, samples, conditional, precision, config, survey)
        raise UserError(
            f"A trial step on {len(items)} sample(s) of shape {tuple(items.shape[1:])} failed, so the model, the loss "
            f"and the data do not fit together. {type(error).__name__}: {error}"
        ) from error


def _check_task(task: Task, generator: nn.Module, batch: Batch, findings: Findings) -> None:
    if not isinstance(batch, Batch):
        raise UserError(f"{type(task).__name__}.prepare must return the batch.")
    with torch.no_grad():
        if (shape := split_output(task.generate(generator, batch))[0].shape) != batch.reals.shape:
            raise UserError(
                f"The generator makes samples of shape {tuple(shape[1:])}, but the data's are "
                f"{tuple(batch.reals.shape[1:])}. Check data.resolution and data.channels."
            )
        findings.task_metrics = list(task.metrics(task.infer(generator, batch), batch))


def _run_phases(
    phases: list[Phase],
    nets: dict[Role, nn.Module],
    objective: Objective,
    batch: Batch,
    precision: Precision,
    findings: Findings,
) -> None:
    for phase in phases:
        with ExitStack() as stack:
            for role, anatomy in findings.anatomies.items():
                stack.enter_context(surveying(nets[role], anatomy))
            prepared = objective.task.prepare(nets["generator"], replace(batch))
            with precision.autocast():
                loss, statistics = phase.operation(prepared)
        if not _reaches_all(loss, list(trained_parameters(nets[phase.role]).values())):
            findings.has_unused_parameters.add(phase.role)
        findings.statistic_names.update(statistics)
    findings.statistic_names.update(objective.advance_all(Group(device=precision.device), 1, 0.0))


def _reaches_all(loss: Tensor, weights: list[Tensor]) -> bool:
    """Each gradient is dropped as it comes, as a net that is to be sharded may leave no room for them all."""

    def drop(gradient: Tensor | None) -> Tensor | None:
        return gradient if gradient is None or gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as hooks:
        for weight in weights:
            hooks.enter_context(weight.register_hook(drop))
        return all(gradient is not None for gradient in torch.autograd.grad(loss, weights, allow_unused=True))
