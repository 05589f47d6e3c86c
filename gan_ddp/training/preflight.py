"""A trial of the nets and the objective, so that what cannot work is refused before step 1."""

import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from gan_ddp import console
from gan_ddp.config.schema import LossConfig, TrainConfig
from gan_ddp.contracts import Role
from gan_ddp.data import Samples
from gan_ddp.data.pixels import contiguous_inputs
from gan_ddp.distributed.group import Group
from gan_ddp.errors import TrainingError, UserError, is_out_of_memory, listing
from gan_ddp.models import blurring
from gan_ddp.models.soundness import require_finite
from gan_ddp.objectives.batch import Batch, Verdict
from gan_ddp.objectives.objective import Objective
from gan_ddp.objectives.task import Task, split_output
from gan_ddp.strategies.anatomy import Anatomy, surveying
from gan_ddp.strategies.tensors import trained_parameters
from gan_ddp.torch_internals import BatchNorm
from gan_ddp.training.ema import copy_of
from gan_ddp.training.machine import Precision
from gan_ddp.training.splitting import Habits, watching_habits
from gan_ddp.training.trainer import Phase, plan_phases
from gan_ddp.training.value_ranges import Ending, ending_of

_LAYOUT_COMPLAINT = re.compile("view size is not compatible|contiguous|stride", re.IGNORECASE)
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


@dataclass
class Findings:
    channels_last: bool = True
    takes_batch_means: bool = False
    statistic_names: set[str] = field(default_factory=set)
    task_metrics: list[str] = field(default_factory=list)
    blurs: list[blurring.Call] = field(default_factory=list)
    anatomies: dict[Role, Anatomy] = field(default_factory=dict)
    endings: dict[Role, Ending | None] = field(default_factory=dict)
    habits: dict[str, Habits] = field(default_factory=dict)  # Of each net, and of the "objective".
    in_step: list[str] = field(default_factory=list)  # The nets that take the same path on all ranks.
    faults: list[str] = field(default_factory=list)  # The run could go on with them, and would learn badly.
    unreached: list[str] = field(default_factory=list)  # Weights that no loss of the trial depended on.


def check_nets(nets: dict[Role, nn.Module]) -> None:
    for role, net in nets.items():
        if not isinstance(net, nn.Module) or isinstance(net, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UserError(f"The {role} must be a bare nn.Module, and is a {type(net).__name__}. We do the wrapping.")
        if not trained_parameters(net):
            raise UserError(f"The {role} has no weights to train. If they are frozen, call its requires_grad_(True).")
        require_finite(net, f"the {role}")


def check_combination(loss: LossConfig, generator: nn.Module, discriminator: nn.Module, is_zoo: bool) -> None:
    if any(isinstance(layer, nn.SyncBatchNorm) for net in (generator, discriminator) for layer in net.modules()):
        raise UserError(
            "The model has nn.SyncBatchNorm, which hangs when one rank samples alone. "
            "Use plain batch norm, which train.sync_batchnorm synchronises."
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


def size_lazy_layers(
    nets: dict[Role, nn.Module], task: Task, samples: Samples, num_classes: int, precision: Precision
) -> None:
    """They have no weights until their first call, and DDP, the optimizers and the average need them before."""
    if not any(map(_lazy_names, nets.values())):
        return
    batch, task = _trial_batch(Batch, samples, num_classes, precision), copy_of(task)
    try:
        with ExitStack() as stack, torch.no_grad():
            for net in nets.values():
                stack.enter_context(contiguous_inputs(precision.place(net)))
            batch = _prepared(task, nets["generator"], batch)
            task.generate(nets["generator"], batch)
            task.discriminate(nets["discriminator"], batch.reals, batch)
    except Exception as error:
        _explain(error, batch, num_classes)
    for role, net in nets.items():
        refuse_lazy_layers(net, f"The {role} has lazy layers that a first call does not reach")


def refuse_lazy_layers(part: nn.Module, problem: str) -> None:
    if names := _lazy_names(part):
        raise UserError(f"{problem}: {listing(names)}. Use layers with given sizes, such as nn.Linear.")


def _lazy_names(part: nn.Module) -> list[str]:
    return [name for name, each in [*part.named_parameters(), *part.named_buffers()] if nn.parameter.is_lazy(each)]


def try_out(
    nets: dict[Role, nn.Module],
    objective: Objective,
    samples: Samples,
    num_classes: int,
    precision: Precision,
    config: TrainConfig,
    survey: bool = False,
    watching: Callable[[int], AbstractContextManager[Any]] = nullcontext,
) -> Findings:
    """Run every phase once on a few samples. This spoils the buffers of `nets` and `objective`: pass spare ones.

    `watching(count)` surrounds the first pass through G and D.
    """
    channels_last = config.channels_last
    findings = Findings(channels_last)

    class WatchedBatch(Batch):
        def mean(self, values: Tensor) -> Tensor:
            findings.takes_batch_means = True
            return super().mean(values)

    batch = prepared = _trial_batch(WatchedBatch, samples, num_classes, precision)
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
            prepared = _prepared(task, generator, replace(batch))
            with watching(len(batch.reals)), precision.autocast():
                _first_pass(task, nets, prepared, findings)
            with torch.no_grad():
                findings.task_metrics = list(task.metrics(task.infer(generator, prepared), prepared))
            findings.anatomies = {role: Anatomy() for role in nets if survey}
            with watching_habits(objective, precision.device) as findings.habits["objective"]:
                _run_phases(phases, nets, objective, batch, precision, findings)
            findings.habits["objective"].batch_norms = 0  # Those of the nets were counted too.
            return findings
    except Exception as error:
        # A net that calls `view` on images or feature maps works only in the ordinary layout.
        if channels_last and not isinstance(error, UserError) and _LAYOUT_COMPLAINT.search(str(error)):
            config = config.model_copy(update={"channels_last": False})
            return try_out(nets, objective, samples, num_classes, precision, config, survey, watching)
        _explain(error, prepared, num_classes)


def _trial_batch(kind: type[Batch], samples: Samples, num_classes: int, precision: Precision) -> Batch:
    """Its labels are the last class's, for which an embedding that is too small has no row."""
    items, labels, inputs = samples.for_nets(precision.device, precision.dtype)
    return kind(items, labels=torch.full_like(labels, num_classes - 1) if num_classes else None, condition=inputs)


def _prepared(task: Task, generator: nn.Module, batch: Batch) -> Batch:
    if not isinstance(batch := task.prepare(generator, batch), Batch):
        raise UserError(f"{type(task).__name__}.prepare must return the batch.")
    return batch


def _explain(error: Exception, batch: Batch, num_classes: int) -> NoReturn:
    """A user's code can fail with any exception. In place of a traceback, this says where, and on what."""
    if isinstance(error, UserError | TrainingError) or is_out_of_memory(error):
        raise error
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not any(map(Path(each.filename).is_relative_to, _LIBRARIES))]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    latents = "" if batch.latents is None else f"z of shape {tuple(batch.latents.shape)}, and "
    labels = f"labels from 0 to {num_classes - 1}" if num_classes else "no labels (data.conditional=true gives them)"
    raise UserError(
        f"A trial step on {len(batch.reals)} sample(s) of shape {tuple(batch.reals.shape[1:])} failed{place}, so the "
        f"model, the loss and the data do not fit together. {type(error).__name__}: {str(error).rstrip('.')}. "
        f"The nets are called as G({'z' if latents else 'x'}, labels) and D(x, labels), with {latents}{labels}."
    ) from error


def _first_pass(task: Task, nets: dict[Role, nn.Module], batch: Batch, findings: Findings) -> None:
    with watching_habits(nets["generator"], batch.reals.device) as findings.habits["generator"]:
        fakes = split_output(task.generate(nets["generator"], batch))[0]
    if not isinstance(fakes, Tensor):
        raise UserError(f"The generator gave a {type(fakes).__name__}. It must give samples, or (samples, dict).")
    if fakes.shape != batch.reals.shape:
        made, real = tuple(fakes.shape[1:]), tuple(batch.reals.shape[1:])
        is_permuted = len(real) == 3 and made[1:] == real[:2] != real[1:]
        mend = "Yield floats with their channels first" if is_permuted else "Check data.resolution and data.channels"
        raise UserError(f"The generator makes samples of shape {made}, but the data's are {real}. {mend}.")
    with watching_habits(nets["discriminator"], batch.reals.device) as findings.habits["discriminator"]:
        result = task.discriminate(nets["discriminator"], fakes.to(batch.reals.dtype), batch)
    ending = next(filter(None, map(ending_of, Verdict.of(result, len(fakes)).heads)), None)
    findings.endings = {"generator": ending_of(fakes), "discriminator": ending}


def _run_phases(
    phases: list[Phase],
    nets: dict[Role, nn.Module],
    objective: Objective,
    batch: Batch,
    precision: Precision,
    findings: Findings,
) -> None:
    beside = {name: each for name, each in objective.state().items() if each.requires_grad}
    weights = {role: {f"{role}.{name}": each for name, each in trained_parameters(nets[role]).items()} for role in nets}
    reached: dict[Role, set[str]] = {role: set() for role in nets}
    for phase in phases:
        with ExitStack() as stack:
            for role, anatomy in findings.anatomies.items():
                stack.enter_context(surveying(nets[role], anatomy))
            prepared = objective.task.prepare(nets["generator"], replace(batch))
            with precision.autocast():
                loss, statistics = phase.operation(prepared)
        reached[phase.role] |= _differentiate(loss, weights[phase.role] | beside)
        findings.statistic_names.update(statistics)
    findings.statistic_names.update(objective.advance_all(Group(device=precision.device), 1, 0.0))
    trained = {name for role in nets for name in reached[role] if name in weights[role] | objective.weights(role)}
    idle = [name for some in (*weights.values(), beside) for name in some if name not in trained]
    findings.unreached = [name for name in idle if not any(name in names for names in reached.values())]
    if misplaced := [name for name in idle if name not in findings.unreached]:
        findings.faults.append(
            f"{listing(misplaced)} would never be trained. A task's weights learn from G's loss alone, a regulariser's "
            "from that of its role, and an augmentation's from none. Move them to the net or regulariser whose loss "
            "uses them, or freeze them with requires_grad_(False)."
        )


def _differentiate(loss: Tensor, weights: dict[str, Tensor]) -> set[str]:
    """Names those that the loss depends on. Gradients are dropped as they come: a net to be sharded leaves no room."""

    def drop(gradient: Tensor | None) -> Tensor | None:
        return gradient if gradient is None or gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as hooks:
        for weight in weights.values():
            hooks.enter_context(weight.register_hook(drop))
        gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return {name for name, gradient in zip(weights, gradients, strict=True) if gradient is not None}
