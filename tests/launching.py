"""Real ranks that start at once: they are forked from a process that has already imported torch."""

import gc
import json
import multiprocessing
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from sounds import speech
from toys import Kill

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.config.recipes import list_recipes

ROOT = Path(__file__).parents[1]
PATIENCE = 420  # Seconds. It only bounds a hang, and compiling on a busy machine takes minutes.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["gan_ddp.training.launch", "torch._dynamo", "torch.distributed.fsdp", "torch.utils.tensorboard", "timm", "pytest"]
)

# A few steps of the toy nets on the toy images.
TOY = [
    "model.name=toys:build",
    "data.source=toys:Stripes",
    "data.resolution=8",
    "train.steps=6",
    "train.batch_size=12",
    "train.precision=fp32",
    "train.device=cpu",
    "train.threads=1",
    "eval.every=0",
    "log.every=2",
]
PAIRS = ["data.inputs=builtin:fashion"]
AUTOENCODER = ["task={backbone: null, perceptual: 0}", "train.pretrain_steps=1"]
AUTOENCODER += ["model.args={width: 4, multipliers: [1, 1], blocks: 1, latent_channels: 2}"]
UPSCALER = ["task={scale: 2, backbone: null, perceptual: 0}", "model.args={width: 4, blocks: 1}"]
UPSCALER += ["train.pretrain_steps=1"]
STYLEGAN3 = ["model.args={width: 4, layers: 3}", "loss.regularizers.r1.every=3", "augment.probability=0.5"]
VOCODERS = {
    "hifigan": "model.args={strides: [16], kernels: [3], dilations: [[3]], periods: [3], scales: 1}",
    "vocos": "model.args={blocks: 1, periods: [3], ffts: [128]}",  # At 64, oneDNN errs in bf16 on one column.
}
SOUND = ["data={sample_rate: 8000, segment: 256}", "task.mel={fft: 64, hop: 16, bands: 8, high: null}"]


def distinct_recipes():
    """Less those that are another with other numbers."""
    return [recipe for recipe in list_recipes() if recipe not in ("plain", "stylegan3_t", "real_esrgan")]


def narrowed(recipe):
    """Overrides that make a recipe tiny, and leave it all its techniques."""
    common = ["model.args.width=8", "data.resolution=16", "train.batch_size=4", "train.micro_batch_size=null"]
    if recipe in VOCODERS:
        return [*common, *SOUND, f"data.source={speech()}", VOCODERS[recipe]]
    own = {
        "stylegan2_ada": ["loss.regularizers={r1: {every: 3}, path_length: {every: 2}}", "augment.probability=0.5"],
        "stylegan3_t": STYLEGAN3,
        "stylegan3_r": [*STYLEGAN3, "augment={blur_sigma: 2, blur_images: 12}"],
        "r3gan": ["model.args.blocks=1", "train.burn_in=1", "augment.probability=0.3"],
        "few_photos": [
            "model.args={width: 2, latent_dim: 8, backbone_side: 64}",
            "train={pretrain_steps: 1, d_warmup_steps: 0}",
        ],
        "pix2pix": [*PAIRS, "data.input_channels=3", "task.backbone=null", "model.args={width: 2, norm: batch}"],
        "cyclegan": [*PAIRS, "task.pool=6", "model.args={width: 2, blocks: 1}"],
        **dict.fromkeys(("esrgan", "real_esrgan", "compact"), UPSCALER),
        "autoencoder_kl": AUTOENCODER,
        "vqgan": [*AUTOENCODER, "model.args={codes: 8, unit_codes: true}"],
        **{name: ["train.d_steps=2"] for name in ("biggan", "sngan", "wgan_gp")},
    }
    return [*common, *own.get(recipe, [])]


def free_port():
    """Below those that the system hands out, as another test's connection could take one of these meanwhile."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", random.SystemRandom().randrange(10_000, 32_000))) as probe,
        ):
            return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def _be_rank(function, args, environment, log):
    gc.freeze()  # Or a collection would copy every page of what was imported before the fork.
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(function(*args))


class Job:
    """`function(*args)` on each of some ranks. Its result is the rank's exit status."""

    _all: ClassVar[list] = []

    def __init__(self, function, *args, ranks=1, rank_args=None, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = [Path(self._folder.name) / f"{rank}.log" for rank in range(ranks)]
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
        }
        self.processes = []
        for rank, log in enumerate(self._logs):
            log.touch()
            launcher = shared | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            variables = os.environ | {key: str(value) for key, value in (launcher | (environment or {})).items()}
            process = _FORKS.Process(
                target=_be_rank, args=(function, rank_args[rank] if rank_args else args, variables, log)
            )
            process.start()
            self.processes.append(process)
        self._all.extend(self.processes)

    @property
    def output(self):
        return "".join(log.read_text() for log in self._logs)

    def wait(self, ranks=None):
        """The exit statuses of all ranks, or of those named."""
        chosen = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        deadline = time.monotonic() + PATIENCE
        for process in chosen:
            process.join(max(deadline - time.monotonic(), 0))
            assert process.exitcode is not None, f"a rank hangs:\n{self.output}"
        return [process.exitcode for process in chosen]

    def expect(self, status=0):
        assert set(self.wait()) == {status}, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def signal(self, number, ranks=None):
        for rank in range(len(self.processes)) if ranks is None else ranks:
            os.kill(self.processes[rank].pid, number)

    @classmethod
    def kill_all(cls):
        while cls._all:
            process = cls._all.pop()
            process.kill()
            process.join()


def start(run_dir, *overrides, ranks=1, base=TOY, environment=None):
    return Job(main, ["train", *base, f"run.dir={run_dir}", *overrides], ranks=ranks, environment=environment)


def train(run_dir, *overrides, ranks=1, base=TOY):
    """Train to the end, and return the last checkpoint."""
    start(run_dir, *overrides, ranks=ranks, base=base).expect(0)
    return latest(run_dir)


def _train_from_python(arguments):
    recipe, overrides, objects = pickle.loads(arguments)
    gan_ddp.train(gan_ddp.load_config(recipe, overrides), **objects)


def start_python(run_dir, *overrides, ranks=1, recipe=None, **objects):
    """`gan_ddp.train` on each rank, with copies of the objects: multiprocessing's own pickling would share them."""
    return Job(_train_from_python, pickle.dumps((recipe, [*overrides, f"run.dir={run_dir}"], objects)), ranks=ranks)


def kill_and_resume(run_dir, *overrides, callbacks=(), then=(), **options):
    """Train with a SIGKILL after step 3, launch again with the overrides `then`, and return the last checkpoint."""
    callbacks = [*callbacks, Kill(3, run_dir.with_suffix(".killed"))]
    launch = partial(start_python, run_dir, *overrides, "checkpoint.every=2", callbacks=callbacks, **options)
    job = launch()
    assert job.wait()[0] == -signal.SIGKILL, job.output
    assert "from step 2" in launch(*then).expect(0)
    return latest(run_dir)


def torchrun(*arguments, options=("--standalone", "--nproc-per-node=2"), prefix=()):
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", *options, str(ROOT / "train.py"), *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def saved_steps(run_dir):
    return sorted(int(path.stem[5:]) for path in (run_dir / "checkpoints").glob("step-*.pt"))


def latest(run_dir):
    return torch.load(run_dir / "checkpoints" / f"step-{saved_steps(run_dir)[-1]:08d}.pt", weights_only=True)


def metrics(run_dir):
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def without_speed(lines):
    return [{key: value for key, value in line.items() if key != "images_per_second"} for line in lines]


def assert_same_weights(first, second, tolerance=1e-10, nets=("generator", "discriminator", "generator_ema")):
    for net in nets:
        torch.testing.assert_close(first[net], second[net], rtol=tolerance, atol=tolerance)


def assert_identical(first, second, path="checkpoint"):
    """Bit for bit, in everything but the configuration."""
    if isinstance(first, dict):
        assert first.keys() == second.keys(), path
        for key in first.keys() - {"config"}:
            assert_identical(first[key], second[key], f"{path}.{key}")
    elif isinstance(first, list | tuple):
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_identical(*pair, f"{path}.{index}")
    elif torch.is_tensor(first):
        assert torch.equal(first, second), path
    else:
        assert repr(first) == repr(second), path
