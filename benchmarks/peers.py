"""What gan_ddp is timed against. Each peer runs under torchrun, and reports its rate in `metrics.jsonl` as we do."""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import plain_upscaler
import plain_vocoder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import report
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gan_ddp
from gan_ddp.config.schema import Config
from gan_ddp.distributed.group import Group
from gan_ddp.models import get_model
from gan_ddp.training.machine import Precision

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if torch.cuda.is_available() else "cpu")


class Clock:
    def __init__(self, config: Config) -> None:
        self.config, self.step, self.since = config, 0, time.perf_counter()

    def tick(self, loss: Tensor) -> None:
        self.step += 1
        if self.step % self.config.log.every == 0:
            line = {"step": self.step, "loss/g": loss.item()}  # Waits for the device.
            now = time.perf_counter()
            line["images_per_second"] = self.config.log.every * self.config.train.batch_size / (now - self.since)
            self.since = now
            report(self.config, line)


def loader(config: Config) -> DataLoader:
    """The images are already decoded and in memory."""
    data = gan_ddp.load_dataset(config.data.source, config.data.resolution, config.data.channels)
    tensors = TensorDataset(*data.fetch(range(len(data))))
    sampler = DistributedSampler(tensors, RANKS, RANK)
    size = config.train.batch_size // RANKS
    return DataLoader(tensors, size, sampler=sampler, drop_last=True, pin_memory=DEVICE.type == "cuda")


def endless(config: Config) -> Iterator[Tensor]:
    for images, _ in itertools.chain.from_iterable(itertools.repeat(loader(config))):
        yield images.to(DEVICE, non_blocking=True) / 127.5 - 1


def usual_dcgan() -> tuple[nn.Module, nn.Module]:
    up: list[nn.Module] = [nn.Unflatten(1, (100, 1, 1)), nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for wide, narrow in itertools.pairwise([512, 256, 128, 64, 3]):
        up += [nn.BatchNorm2d(wide), nn.ReLU(True), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
    down: list[nn.Module] = [nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)]
    for narrow, wide in itertools.pairwise([64, 128, 256, 512]):
        down += [nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*up, nn.Tanh()), nn.Sequential(*down, nn.Conv2d(512, 1, 4, bias=False), nn.Flatten(0))


def adam(net: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(net.parameters(), lr=2e-4, betas=(0.5, 0.999))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def lightning(config: Config) -> None:
    """As in Lightning's GAN tutorial: manual optimisation, toggled optimizers, and a G forward for each update."""
    G, D = usual_dcgan()

    def step(batch: list[Tensor], update: Callable[..., Tensor]) -> Tensor:
        reals = batch[0] / 127.5 - 1
        z = torch.randn(len(reals), 100, device=reals.device)
        loss = update("generator", lambda: F.softplus(-D(G(z))).mean())
        update("discriminator", lambda: (F.softplus(-D(reals)) + F.softplus(D(G(z).detach()))).mean())
        return loss

    fit(config, [G, D], step)


def fit(config: Config, parts: list[nn.Module], step: Callable[..., Tensor]) -> None:
    import lightning as L

    clock = Clock(config)

    class Gan(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.automatic_optimization, self.parts = False, nn.ModuleList(parts)

        def training_step(self, batch: list[Tensor]) -> None:
            clock.tick(step(batch, self.update))
            self.trainer.should_stop = clock.step >= config.train.steps

        def update(self, role: str, compute: Callable[[], Tensor]) -> Tensor:
            self.toggle_optimizer(optimizer := self.optimizers()[role == "discriminator"])
            self.manual_backward(loss := compute())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
            torch.clear_autocast_cache()  # Or the next update would see weights cast before this one.
            return loss

        def configure_optimizers(self) -> list[torch.optim.Adam]:
            return [adam(net) for net in parts[:2]]

    L.Trainer(
        accelerator=DEVICE.type,
        devices=RANKS,
        strategy="ddp_find_unused_parameters_true",
        precision="bf16-mixed" if config.train.precision == "bf16" else "32-true",
        max_epochs=-1,
        default_root_dir=config.run.dir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        benchmark=True,
    ).fit(Gan(), loader(config))


def wrap(net: nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(net.to(DEVICE), broadcast_buffers=False)


def naive(config: Config) -> None:
    """The fakes are not detached, and D is not frozen."""
    G, D = map(wrap, usual_dcgan())
    g_optimizer, d_optimizer, clock = adam(G), adam(D), Clock(config)
    for reals in itertools.islice(endless(config), config.train.steps):
        z = torch.randn(len(reals), 100, device=DEVICE)
        descend(d_optimizer, (F.softplus(-D(reals)) + F.softplus(D(G(z)))).mean())
        descend(g_optimizer, loss := F.softplus(-D(G(z))).mean())
        clock.tick(loss)


class Stock(nn.Module):
    def __init__(self, net: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.net, x, None)


def eager(config: Config) -> None:
    """A careful fp32 loop over a zoo model's weights, in the stock operators that the tests hold the zoo to."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "models"))
    from plain_nets import PLAIN

    from gan_ddp.objectives.losses import LOSSES

    nets = get_model(config.model.name, config.data.resolution, 3, 0, **config.model.args)
    G, D = (wrap(Stock(net, function)) for net, function in zip(nets, PLAIN[config.model.name], strict=True))
    g_optimizer, d_optimizer, clock, batches = adam(G), adam(D), Clock(config), endless(config)
    loss, penalties = LOSSES.build(config.loss.name, {}, "loss"), config.loss.regularizers

    def latents() -> Tensor:
        return torch.randn(config.train.batch_size // RANKS, nets[0].latent_dim, device=DEVICE)

    def penalty(logits: Tensor, images: Tensor) -> Tensor:
        return torch.autograd.grad(logits.sum(), images, create_graph=True)[0].square().sum() / len(images) / 40

    interval = penalties["r1"].every if "r1" in penalties else 0
    for step in range(1, config.train.steps + 1):
        for reals in itertools.islice(batches, config.train.d_steps):
            with torch.no_grad():
                fakes = G(latents())
            real, fake = (D(images.requires_grad_(interval == 1)) for images in (reals, fakes))
            extra = penalty(real, reals) + penalty(fake, fakes) if interval == 1 else 0
            descend(d_optimizer, loss.discriminator(real, fake) + extra)
        D.requires_grad_(False)
        with D.no_sync():
            real = D(reals.detach()) if config.loss.name == "relativistic" else None
            descend(g_optimizer, g_loss := loss.generator(real, D(G(latents()))))
        D.requires_grad_(True)
        if interval > 1 and step % interval == 0:
            real = D(reals.requires_grad_())
            descend(d_optimizer, interval * penalty(real, reals) + 0 * real.sum())
        clock.tick(g_loss)


def eager_images(config: Config, shares_forward: bool = False) -> None:
    """As `eager`, for pix2pix and ESRGAN: stock operators, and a G forward for each update."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "models"))
    from plain_image_nets import PLAIN

    is_paired = config.model.name == "pix2pix"
    nets = get_model(config.model.name, config.data.resolution, 3, 0, **config.model.args)
    plain = [lambda net, x, _, function=function: function(net, x) for function in PLAIN[config.model.name]]
    G, D = (wrap(Stock(net, function)) for net, function in zip(nets, plain, strict=True))
    g_optimizer, d_optimizer, clock = adam(G), adam(D), Clock(config)
    size = config.train.batch_size // RANKS

    for _ in range(config.train.steps):
        targets = torch.rand(size, 3, *[config.data.resolution] * 2, device=DEVICE) * 2 - 1
        inputs = targets.flip(0) if is_paired else F.avg_pool2d(targets, 4)
        with torch.set_grad_enabled(shares_forward):
            fakes = G(inputs)

        def logits(images: Tensor, inputs: Tensor = inputs) -> Tensor:
            return D(torch.cat([inputs, images], 1))[0] if is_paired else D(images)

        real, fake = logits(targets), logits(fakes.detach())
        if not is_paired:
            real, fake = real - fake.detach().mean(), fake - real.detach().mean()
        descend(d_optimizer, (F.softplus(-real) + F.softplus(fake)).mean() / 2)
        D.requires_grad_(False)
        with D.no_sync():
            fakes = fakes if shares_forward else G(inputs)
            if is_paired:
                loss = F.softplus(-logits(fakes)).mean() + 100 * F.l1_loss(fakes, targets)
            else:
                real, fake = logits(targets), logits(fakes)
                loss = (F.softplus(real - fake.mean()) + F.softplus(real.mean() - fake)).mean() + F.l1_loss(
                    fakes, targets
                )
            descend(g_optimizer, loss)
        D.requires_grad_(True)
        clock.tick(loss)


def sharing_images(config: Config) -> None:
    """With one G forward for both updates, as in those papers' own code."""
    eager_images(config, shares_forward=True)


def plain_compact(config: Config, loop: ModuleType = plain_upscaler) -> None:
    precision, clock = Precision.choose(config.train.precision, Group(device=DEVICE)), Clock(config)
    losses = loop.steps(config, config.train.batch_size // RANKS, precision, wrap)
    for loss in itertools.islice(losses, config.train.steps):
        clock.tick(loss)


def plain_hifigan(config: Config) -> None:
    plain_compact(config, plain_vocoder)


def convolution(config: Config) -> None:
    """The best rate of a large 3x3 convolution on each rank, with all ranks busy."""
    precision = Precision.choose(config.train.precision, Group(device=DEVICE))
    dtype = torch.bfloat16 if precision.name == "bf16" else torch.float32
    shapes = (256 if DEVICE.type == "cuda" else 8, 256, 32, 32), (256, 256, 3, 3)
    x, weight = (torch.randn(shape).to(DEVICE, dtype, memory_format=torch.channels_last) for shape in shapes)
    dist.barrier()
    for _ in range(12):
        start = time.perf_counter()
        [F.conv2d(x, weight, padding=1) for _ in range(4)][-1][0, 0, 0, 0].item()
        report(
            config, {"flops_per_second": RANKS * 4 * 2 * x.numel() * weight[0].numel() / (time.perf_counter() - start)}
        )


def main() -> None:
    functions = lightning, naive, eager, eager_images, sharing_images, plain_compact, plain_hifigan, convolution
    peers = {peer.__name__: peer for peer in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--config")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    config = gan_ddp.load_config(args.config, args.overrides)
    torch.set_num_threads(config.train.threads or torch.get_num_threads())
    torch.backends.cudnn.benchmark = True
    if not args.peer.startswith("lightning"):
        if DEVICE.type == "cuda":
            torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    peers[args.peer](config)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
