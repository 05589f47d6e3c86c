"""What the tasks share whose every input has a right answer: a perceptual distance, and the scores."""

from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from gan_ddp import console
from gan_ddp.errors import UserError
from gan_ddp.models.backbones import naming_the_mend
from gan_ddp.models.ops.fidelity import psnr, ssim
from gan_ddp.models.perceptual import Perceptual
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.task import Task

Backbone = Literal["vgg16", "vgg19", "resnet18", "dinov2"] | None


class FidelityTask(Task):
    higher_is_better: tuple[str, ...] = ("psnr", "ssim", "baseline_psnr", "baseline_ssim")
    restores = True

    def __init__(self, backbone: Backbone, weights: str | None, loss_needs_it: bool) -> None:
        super().__init__()
        if backbone is None and loss_needs_it:
            raise UserError("The perceptual loss needs a task.backbone. Name one, or set task.perceptual=0.")
        self.backbone = backbone
        others = "another net" if loss_needs_it else "another net, or null for no perceptual score"
        with naming_the_mend(f"task.weights takes a local file, and task.backbone {others}."):
            self.lpips = Perceptual(backbone, distance="lpips", weights=weights) if backbone else None

    @classmethod
    def after_training(cls, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """Only a score needs the backbone now, and may be done without."""
        if cls.__module__.partition(".")[0] != "gan_ddp":  # A user's subclass has arguments of its own.
            return [arguments]
        arguments = arguments | {"perceptual": 0.0}
        if arguments.get("weights") and not Path(arguments["weights"]).expanduser().exists():
            console.warn(
                f"The backbone's weights are no longer at {arguments.pop('weights')}, so the usual ones are used."
            )
        return [arguments, arguments | {"backbone": None}]

    def settled_arguments(self) -> dict[str, Any]:
        return {"backbone": self.backbone}

    def baseline(self, batch: Batch) -> Tensor | None:
        """What one would get without a net."""
        return None

    def metrics(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        scores = self._scores(outputs, batch.reals)
        if (plain := self.baseline(batch)) is not None:
            scores |= {f"baseline_{name}": values for name, values in self._scores(plain, batch.reals).items()}
        return scores

    def _scores(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        scores = {"psnr": psnr(images, targets), "ssim": ssim(images, targets)}
        scores["l1"] = 127.5 * (images.clamp(-1, 1) - targets).abs().flatten(1).mean(1)
        if self.lpips is not None and images.ndim == 4:
            return {"perceptual": self.lpips(images.clamp(-1, 1), targets)} | scores
        return scores
