"""The rows of the report's speed table. As a script, this measures some cells of one row for gpu_report.py.

python benchmarks/gpu_table.py DEVICE ROW COLUMN ...
"""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple


class Row(NamedTuple):
    recipe: str
    resolution: int
    batch: int
    target: float | None = None  # Images a second on an H100. None: replayed, EAGER_FACTOR times the eager rate.
    blurs: bool = False
    options: tuple[str, ...] = ()
    plain: tuple[str, float] | None = None  # A plain loop's module. The target is then so many times its rate.

    @property
    def name(self) -> str:
        return f"{self.recipe}@{self.resolution}"

    def has(self, column: str) -> bool:
        return self.blurs if column in BLURS else bool(self.plain) or column != "plain"


EAGER_FACTOR = 5
_ADA = ("augment={probability: 0.2, final_probability: 0.2}",)
# The most valuable first.
ROWS = [
    Row("stylegan2_ada", 256, 32, target=275, blurs=True, options=_ADA),
    Row("stylegan2_ada", 32, 64, target=1750, blurs=True, options=_ADA),
    Row("r3gan", 32, 64, target=1000, blurs=True),
    Row("compact", 192, 16, plain=("plain_upscaler", 1.25)),
    Row("hifigan", 8192, 16, plain=("plain_vocoder", 1.4)),  # Its size is the recipe's segment.
    Row("dcgan", 64, 128),
    Row("wgan_gp", 32, 64),
    Row("sngan", 32, 64),
    Row("biggan", 32, 64),
]
# These columns are eager too, where the blur of "eager" is a convolution. The other two choose a form, as a run does.
BLURS = ["slices", "pools", "triton"]
COLUMNS = ["eager", "replayed", "compiled", "plain", *BLURS]
_SMALL = ["data.resolution=16", "model.args.width=8", "train.batch_size=4", "train.precision=fp32", "train.threads=1"]


def tell(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def measure(device: str, row: Row, columns: list[str], folder: Path) -> None:
    """Cells share a process, so that cuDNN is tuned once. Before each timing, it waits for a line on stdin."""
    import torch  # The report reads the rows without it.

    from gan_ddp.cli.doctor.speed import images_per_second, warm_up
    from gan_ddp.config.loading import load_config
    from gan_ddp.distributed.world import join_world
    from gan_ddp.errors import first_line
    from gan_ddp.models.ops import blurring
    from gan_ddp.training.build import bare_trainer
    from gan_ddp.training.kernels import choose_blur
    from gan_ddp.training.replay import Replayer

    on_gpu = device == "cuda"
    full = [f"data.resolution={row.resolution}", f"train.batch_size={row.batch}", "train.precision=bf16"]
    options = ["data.channels=3", "eval.every=0", "train.replay=true", *(full if on_gpu else _SMALL), *row.options]
    plain: Any = row.plain and import_module(row.plain[0])
    config = load_config(row.recipe, [*options, *(plain.stand_ins(folder) if plain else [])])
    torch.autograd.set_multithreading_enabled(False)  # Or eager backward passes would be tuned on a second thread.

    def plain_cell() -> dict[str, Any]:
        size, count = config.train.batch_size, 32 if on_gpu else 2
        losses = plain.steps(config, size, trainer.precision, lambda net: net.to(world.device))
        list(islice(losses, 3))[-1].item()
        tell(ready="plain")
        input()
        start = time.perf_counter()
        list(islice(losses, count))[-1].item()  # It waits for the device.
        return {"images_per_second": count * size / (time.perf_counter() - start), "gigabytes": None, "blur": None}

    def cell(column: str, cleanup: ExitStack) -> dict[str, Any]:
        start, blur = time.perf_counter(), column if column in BLURS else "convolution"
        if replayed := column in ("replayed", "compiled"):
            settings = config.train.model_copy(update={"compile": column == "compiled"})
            with blurring.recording() as calls:
                warm_up(trainer)
            blur = choose_blur(settings, calls, trainer.feed.shard, None, world) or blur
        cleanup.enter_context(blurring.using(blur))
        if replayed:
            replayer = Replayer(trainer, settings, all_ours=True)
            cleanup.callback(replayer.close)
            replayer.start()
        warm_up(trainer)
        torch.cuda.empty_cache()  # Of what tuning and checking took.
        warm_up(trainer)
        found: dict[str, Any] = {"set_up_seconds": time.perf_counter() - start, "blur": blur if row.blurs else None}
        tell(ready=column)
        input()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        found["images_per_second"] = images_per_second(trainer, seconds=1.0 if on_gpu else 0.1)
        # Reserved, as a graph's pool does not count as allocated.
        return found | {"gigabytes": torch.cuda.max_memory_reserved() / 1e9 if on_gpu else None}

    with join_world(device) as world, bare_trainer(config, world) as trainer:
        for column in columns:
            try:
                with ExitStack() as cleanup:
                    tell(column=column, **plain_cell() if column == "plain" else cell(column, cleanup))
            except EOFError:  # The report has gone.
                return
            except Exception as error:  # The other cells are still worth having.
                tell(column=column, outcome="failed", message=f"{type(error).__name__}: {first_line(error)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(sys.argv[1], next(row for row in ROWS if row.name == sys.argv[2]), sys.argv[3:], Path(scratch))
