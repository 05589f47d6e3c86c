"""The report: versions, devices, a collective, the fast paths, and training itself."""

import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata

import torch

from gan_ddp import __version__, console
from gan_ddp.cli.doctor import fast_paths
from gan_ddp.cli.doctor.speed import images_per_second, warm_up
from gan_ddp.config.loading import load_config
from gan_ddp.distributed.group import Group, backend_for
from gan_ddp.distributed.world import join_world
from gan_ddp.errors import TrainingError, UserError, first_line
from gan_ddp.training.build import bare_trainer
from gan_ddp.training.machine import has_native_bf16
from gan_ddp.training.replay import Replayer
from gan_ddp.training.trainer import Trainer

_PACKAGES = ("torch", "torchvision", "triton", "numpy", "pillow", "pydantic", "omegaconf", "tensorboard")
_SETTINGS = ("NCCL_", "GLOO_", "TORCH_NCCL_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTORCH_")
_SECONDS_TIMED = 2.0
# Between them: batch norm, a shared forward, ADA, noise in a net, the blur and two lazy penalties.
_RECIPES = {
    "dcgan": ["data.resolution=32", "model.args.width=32"],
    "stylegan2_ada": ["data.resolution=16", "model.args.width=32", "augment.probability=0.5"],
}


def examine(device: str, with_compiler: bool) -> None:
    """All ranks call this, and the leader prints. It raises at the end if any check failed."""
    if not int(os.environ.get("RANK", "0")):  # Before joining, which may be what fails.
        for name, value in _versions().items():
            _print(name, value)
    with join_world(device, timeout_seconds=120) as world:
        for rank, description in enumerate(world.gather(_describe(world.device))):
            _print(f"rank {rank}", description, world)
        passed = [_report("all-reduce", partial(_collective, world), world)]
        for check in (fast_paths.layers, fast_paths.blurs, fast_paths.optimizer):
            passed.append(_report(check.__name__, partial(check, world.device), world))
        for recipe in _RECIPES:
            passed.append(_report(recipe, partial(_train, recipe, False, world), world))
        if with_compiler:
            passed.append(_report("compiled", partial(_train, "stylegan2_ada", True, world), world))
        if not all(passed):
            raise TrainingError(
                f"{passed.count(False)} of {len(passed)} checks failed. Put this output in a bug report."
            )
        _print("result", f"all {len(passed)} checks passed", world)


def _report(name: str, check: Callable[[], str], world: Group) -> bool:
    try:
        with console.silenced():
            passed, finding = True, check()
    except Exception as error:  # Reporting any failure, and going on, is the point.
        passed, finding = False, f"{type(error).__name__}: {first_line(error)}"
    failures = [f"rank {rank}: {why}" for rank, (fine, why) in enumerate(world.gather((passed, finding))) if not fine]
    _print(name, f"FAILED on {failures[0]}" if failures else f"ok: {finding}", world)
    return not failures


def _print(name: str, value: str, world: Group | None = None) -> None:
    if world is None or world.is_leader:
        print(f"{name:<14} {value}", flush=True)


def _versions() -> dict[str, str]:
    packages = []
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages.append(f"{name} {metadata.version(name)}")
    cuda = f"none available (torch was built for {torch.version.cuda or 'the CPU alone'})"
    if torch.cuda.is_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
        cuda = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    return {
        "gan_ddp": f"{__version__}, on Python {platform.python_version()}, {platform.platform()}",
        "packages": ", ".join(packages),
        "CUDA": cuda,
        "environment": " ".join(settings) or "nothing set",
    }


def _describe(device: torch.device) -> str:
    kind = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        kind = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    return f"{device} on {platform.node()}: {kind}, {'' if has_native_bf16(device) else 'no '}native bf16"


def _collective(world: Group) -> str:
    vector = torch.empty(2**22, device=world.device)
    for _ in range(3):  # The first ones open the connections.
        start = time.perf_counter()
        torch.distributed.all_reduce(vector.fill_(world.rank + 1), group=world.tensors)
        is_right = bool((vector == world.size * (world.size + 1) / 2).all())
        seconds = time.perf_counter() - start
        if not is_right:
            raise fast_paths.Mismatch("the sum over the ranks is wrong")
    return f"16 MiB over {world.size} rank(s) with {backend_for(world.device)} in {seconds * 1e3:.1f} ms"


def _train(recipe: str, compiled: bool, world: Group) -> str:
    batch = f"train.batch_size={(64 if world.device.type == 'cuda' else 16) * world.size}"
    config = load_config(recipe, [*_RECIPES[recipe], batch, "train.replay=true", f"train.compile={compiled}"])
    with bare_trainer(config, world) as trainer:
        eager = _images_per_second(trainer)
        replayer = Replayer(trainer, config.train, all_ours=True)
        try:
            replayer.start()
        except UserError as error:
            raise fast_paths.Mismatch(f"{eager:,.0f} images/s eagerly. {error}") from error
        replayed = _images_per_second(trainer)
        replayer.close()
    match = f"to {replayer.largest_error:.0e}" if replayer.largest_error else "bit for bit"
    return f"narrowed, {eager:,.0f} images/s eagerly and {replayed:,.0f} replayed; alike {match}"


def _images_per_second(trainer: Trainer) -> float:
    warm_up(trainer)
    return images_per_second(trainer, _SECONDS_TIMED)
