"""A trial of the nets and the objective, so that what cannot work is refused before step 1."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import ROLES
from gan_ddp.data import TrainingSet
from gan_ddp.data.pixels import ordinary_layout
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.distributed.group import Group
from gan_ddp.errors import TrainingError, UserError, is_out_of_memory, listing, suggest
from gan_ddp.models.ops import blurring
from gan_ddp.objectives.objective import Objective
from gan_ddp.strategies.block_map import BlockMap, surveying
from gan_ddp.strategies.tensors import trained_parameters
from gan_ddp.tasks.batch import Batch, Verdict
from gan_ddp.tasks.scene import split_output
from gan_ddp.tasks.task import Task
from gan_ddp.training.ema import copy_of
from gan_ddp.training.machine import Precision
from gan_ddp.training.phases import Phase, plan_phases
from gan_ddp.training.setup import Setup, build_objective
from gan_ddp.training.splitting import Behaviour, batch_norms_in, watching_behaviour
from gan_ddp.training.value_ranges import Ending, Endings, check_ranges

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


@dataclass
class Findings:
    spare_generator: nn.Module  # The copy of G that was tried. It can hold the average.
    takes_batch_means: bool = False
    statistic_names: set[str] = field(default_factory=set)
    task_metrics: list[str] = field(default_factory=list)
    blurs: list[blurring.Call] = field(default_factory=list)
    block_maps: dict[str, BlockMap] = field(default_factory=dict)
    endings: dict[str, Ending | None] = field(default_factory=dict)
    behaviour: dict[str, Behaviour] = field(default_factory=dict)  # Of each net, and of the "objective".
    in_step: list[str] = field(default_factory=list)  # The nets that take the same path on all ranks.
    faults: list[str] = field(default_factory=list)  # The run could go on with them, and would learn badly.
    unreached: list[str] = field(default_factory=list)  # Weights that no loss of the trial depended on.

    @property
    def terms(self) -> list[str]:
        """The names of those that the task adds to a loss."""
        names = [name.removeprefix("loss/") for name in self.statistic_names if name.startswith("loss/")]
        return sorted(set(names) - {"d", "g"})


def try_out(setup: Setup, data: TrainingSet, nets: dict[str, nn.Module]) -> Findings:
    """Run every phase once on a few samples. All ranks call this, and agree on what follows from it."""
    world, loss = setup.world, setup.config.loss
    with private_randomness(0, setup.precision.device):
        findings = world.together(lambda: _try_copies(setup, data, nets))
    if strays := [name for name in loss.terms if name not in (known := ["adversarial", *findings.terms])]:
        raise UserError(f"'loss.terms.{strays[0]}' is no term of this run's task. {suggest(strays[0], known)}")
    is_zoo = setup.is_from_zoo("generator") and setup.objective.task.from_noise
    findings.faults = world.on_leader(lambda: findings.faults + check_ranges(findings.endings, data, loss.name, is_zoo))
    findings.in_step = [
        name for name, behaviour in findings.behaviour.items() if not world.any(behaviour.picks_its_path)
    ]
    return findings


def _try_copies(setup: Setup, data: TrainingSet, originals: dict[str, nn.Module]) -> Findings:
    """A trial moves buffers, and whatever else a forward changes."""
    config, is_sharded = setup.config, setup.strategy.shards_weights
    precision = (
        setup.precision.on_host() if is_sharded and not _has_room(setup.precision, originals) else setup.precision
    )
    nets = {
        name: precision.place(copy_of(net, lazily=is_sharded and name in setup.optimizers))
        for name, net in originals.items()
    }
    objective = build_objective(config, setup.supplied.task and copy_of(setup.supplied.task), precision)
    objective.task.adapt(data, setup.shard.batch_size)
    precision.place(objective)
    findings, G, task = Findings(nets["generator"]), nets["generator"], objective.task
    findings.block_maps = {name: BlockMap() for name in setup.optimizers if is_sharded or config.train.recompute}

    class WatchedBatch(Batch):
        def mean(self, values: Tensor) -> Tensor:
            findings.takes_batch_means = True
            return super().mean(values)

    bare = batch = trial_batch(setup, data, precision, WatchedBatch, _pools_samples(setup, nets))
    with explaining_failure(lambda: batch, setup.num_classes(data)), ExitStack() as stack:
        for net in () if config.train.channels_last else nets.values():
            stack.enter_context(ordinary_layout(net))
        findings.blurs = stack.enter_context(blurring.recording())
        phases = plan_phases(nets, objective, config.train.model_copy(update={"d_steps": 1, "d_warmup_steps": 0}))
        batch = prepared(task, G, replace(bare))
        if config.train.pretrain_steps:
            task.before_pretraining(nets["discriminator"], data, [bare])
        with precision.autocast(), Endings() as endings:
            _first_pass(task, nets, phases, batch, findings, endings)
        with torch.no_grad():
            findings.task_metrics = list(task.metrics(task.infer(G, batch), batch))
        with watching_behaviour(objective, precision.device) as findings.behaviour["objective"]:
            _run_phases(phases, nets, objective, bare, precision, findings)
        findings.behaviour["objective"].batch_norms = 0  # Those of the nets were counted too.
        with torch.no_grad():  # As the average is scored: a batch norm cannot train on one sample.
            findings.task_metrics += task.whole_metrics(G.eval(), batch)
    for weight in G.parameters() if is_sharded else ():
        weight.data = weight.new_empty(0)  # The average will bring its own shards.
    return findings


def _has_room(precision: Precision, nets: dict[str, nn.Module]) -> bool:
    """Whether the device can take whole nets, and what a pass derives from their weights."""
    size = sum(weight.numel() for net in nets.values() for weight in net.parameters()) * precision.dtype.itemsize
    return precision.device.type != "cuda" or 3 * size < torch.cuda.mem_get_info(precision.device)[0]


def _pools_samples(setup: Setup, nets: dict[str, nn.Module]) -> bool:
    """Whether batch norm will see other ranks' samples. Without them, a single one may be too few for it."""
    train, workers = setup.config.train, setup.strategy.workers
    is_pooled = train.sync_batchnorm and workers is not None and workers.size > 1 and train.micro_batch_size != 1
    return is_pooled and any(map(batch_norms_in, nets.values()))


def trial_batch(
    setup: Setup, data: TrainingSet, precision: Precision, kind: type[Batch] = Batch, pair: bool = False
) -> Batch:
    """Its labels are the last class's, for which an embedding that is too small has no row."""
    size, classes = 2 if pair else setup.shard.trial_size, setup.num_classes(data)
    stored = data.samples([at % len(data) for at in range(size)])
    samples = data.to_net(stored, precision.device, precision.dtype, bool(setup.config.train.channels_last))
    if not data.condition:
        samples["label"] = torch.full_like(samples["label"], classes - 1)
    return kind.of(samples, conditional=bool(classes))


def prepared(task: Task, generator: nn.Module, batch: Batch) -> Batch:
    if not isinstance(batch := task.prepare(generator, batch), Batch):
        raise UserError(f"{type(task).__name__}.prepare must return the batch.")
    return batch


@contextmanager
def explaining_failure(latest: Callable[[], Batch], num_classes: int) -> Iterator[None]:
    """A user's code can fail with any exception. In place of a traceback, this says where, and on what."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | TrainingError) or is_out_of_memory(error):
            raise
        batch = latest()
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not any(map(Path(each.filename).is_relative_to, _LIBRARIES))]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        latents = "" if batch.latents is None else f"z of shape {tuple(batch.latents.shape)}, and "
        labels = (
            f"labels from 0 to {num_classes - 1}" if num_classes else "no labels (data.conditional=true gives them)"
        )
        if batch.labels is not None and batch.labels.ndim > 1:
            labels = f"labels of N x {num_classes} floats, which gan_ddp.models.LabelEmbedding takes"
        raise UserError(
            f"A trial step on {len(batch.reals)} sample(s) of shape {tuple(batch.reals.shape[1:])} failed{place}, "
            f"so the model, the loss and the data do not fit together. {type(error).__name__}: "
            f"{str(error).rstrip('.')}. The nets are called as G({'z' if latents else 'x'}, labels) and D(x, labels), "
            f"with {latents}{labels}."
        ) from error


def _first_pass(
    task: Task, nets: dict[str, nn.Module], phases: list[Phase], batch: Batch, findings: Findings, endings: Endings
) -> None:
    def watched(name: str, run: Callable[[], Any]) -> Any:
        """What a net reads only at its first call, as when it loads a backbone, cannot make ranks part ways."""
        for _ in range(2):
            with watching_behaviour(nets[name], batch.reals.device) as findings.behaviour[name]:
                result = run()
            if not findings.behaviour[name].picks_its_path:
                break
        return result

    fakes = split_output(output := watched("generator", lambda: task.generate(nets["generator"], batch)))[0]
    if not isinstance(fakes, Tensor):
        raise UserError(f"The generator gave a {type(fakes).__name__}. It must give samples, or (samples, dict).")
    if fakes.shape != batch.reals.shape:
        made, real = tuple(fakes.shape[1:]), tuple(batch.reals.shape[1:])
        is_permuted = len(real) == 3 and made[1:] == real[:2] != real[1:]
        mend = "Yield floats with their channels first" if is_permuted else "Check data.resolution and data.channels"
        raise UserError(f"The generator makes samples of shape {made}, but the data's are {real}. {mend}.")
    result = watched(
        "discriminator", lambda: task.discriminate(nets["discriminator"], fakes.to(batch.reals.dtype), batch)
    )
    ending = next(filter(None, map(endings.of.get, Verdict.of(result, len(fakes)).heads)), None)
    findings.endings = {"generator": endings.of.get(fakes), "discriminator": ending}
    for phase in (each for each in phases if each.net not in ROLES):
        watched(phase.net, partial(phase.operation, replace(batch, fakes=output)))


def _run_phases(
    phases: list[Phase],
    nets: dict[str, nn.Module],
    objective: Objective,
    batch: Batch,
    precision: Precision,
    findings: Findings,
) -> None:
    beside = {name: each for name, each in objective.state().items() if each.requires_grad}
    weights = {role: {f"{role}.{name}": each for name, each in trained_parameters(nets[role]).items()} for role in nets}
    reached: dict[str, set[str]] = {role: set() for role in nets}
    owners: dict[str, str] = {}  # The net that each term trains.
    for phase in phases:
        with ExitStack() as stack:
            for role, block_map in findings.block_maps.items():
                stack.enter_context(surveying(nets[role], block_map))
            given = objective.task.prepare(nets["generator"], replace(batch))
            with precision.autocast():
                loss, statistics = phase.operation(given)
        used = _differentiate(loss, weights[phase.net] | beside) if loss.requires_grad or phase.net in ROLES else set()
        if phase.net not in ROLES and not used & weights[phase.net].keys():
            raise UserError(
                f"{phase.net}_terms does not depend on the {phase.net}. Call scene.nets['{phase.net}'] in it."
            )
        for name in (each for each in statistics if each.startswith("loss/")):
            if (other := owners.setdefault(name, phase.net)) != phase.net and not {other, phase.net} <= {*ROLES}:
                raise UserError(
                    f"The {other} and the {phase.net} both have a term '{name[5:]}'. Give each its own name."
                )
        reached[phase.net] |= used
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
