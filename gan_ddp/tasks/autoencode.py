"""From an image to itself, through a narrow code (Esser et al., arXiv:2012.09841)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import l1_loss

from gan_ddp.config.schema import DataConfig, NonNegative
from gan_ddp.contracts import call, is_autoencoder, samples_of
from gan_ddp.data import TrainingSet, open_crops
from gan_ddp.distributed.group import Group
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.fidelity import Backbone, FidelityTask
from gan_ddp.tasks.scene import Scene

_LIFT = 1024.0  # Keeps the gradients of means above what fp16 can hold.


class Autoencode(FidelityTask):
    """With `summed`, the reconstruction error is summed over a sample's values, as the KL term is."""

    def __init__(
        self,
        perceptual: NonNegative = 1.0,
        kl: NonNegative = 1e-6,
        commitment: NonNegative = 1.0,
        adversarial: NonNegative = 0.5,
        adaptive: bool = True,
        summed: bool = False,
        backbone: Backbone = "vgg16",
        weights: str | None = None,
    ) -> None:
        super().__init__(backbone, weights, loss_needs_it=perceptual > 0)
        self.perceptual, self.code_weights = perceptual, {"kl": kl, "commitment": commitment}
        self.adversarial, self.adaptive, self.summed = adversarial, adaptive, summed

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_crops(config, group, dataset)

    def prepare(self, G: Any, batch: Batch) -> Batch:
        is_gaussian = is_autoencoder(G) and not hasattr(G, "codes")
        noise = {"noise": batch.draws.normal(*G.code_shape(*batch.reals.shape[2:]))} if is_gaussian else {}
        return replace(batch, condition=batch.reals, extras=noise)

    def generate(self, G: Any, batch: Batch) -> Any:
        if is_autoencoder(G):
            return G(batch.reals, batch.extras.get("noise"), with_terms=True)
        return call(G, batch.reals, None)

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        factor = self._sum_factor(scene)
        terms = {"l1": factor * l1_loss(scene.fakes, scene.reals)}
        if self.perceptual and self.lpips:
            terms["perceptual"] = factor * self.perceptual * self.lpips(scene.fakes, scene.reals).mean()
        if "indices" in scene.outputs:
            _log_code_usage(scene)
        return terms | {
            name: weight * scene.outputs[name] for name, weight in self.code_weights.items() if name in scene.outputs
        }

    def adversarial_weight(self, scene: Scene, adversarial: Tensor, terms: dict[str, Tensor]) -> float | Tensor:
        """`adversarial` times |∇ reconstruction| / (|∇ adversarial| + 1e-4), at G's last layer."""
        if not self.adaptive:
            return self.adversarial
        factor, reconstruction = self._sum_factor(scene), terms["l1"] + terms.get("perceptual", 0)
        # The factor is taken out and put back, as a sum's gradient would overflow in fp16.
        ratio = factor * _gradient_norm(reconstruction / factor, scene) / (_gradient_norm(adversarial, scene) + 1e-4)
        scene.logged["weight/adversarial"] = weight = self.adversarial * ratio.clamp(0, 1e4)
        return weight

    def infer(self, G: Any, batch: Batch) -> Tensor:
        return samples_of(G, batch.reals)

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        return [batch.reals, self.infer(G, batch)]

    def _sum_factor(self, scene: Scene) -> int:
        return scene.reals.shape[1:].numel() if self.summed else 1


def _gradient_norm(loss: Tensor, scene: Scene) -> Tensor:
    """The norm of a loss's gradient over all ranks: for G's last weight or, if G does not give that, for its output."""
    (gradient,) = torch.autograd.grad(loss * _LIFT, scene.fakes, retain_graph=True)
    if "last_input" in scene.outputs:
        of_weight = scene.generator.last_weight_gradient(scene.outputs["last_input"], gradient)
        return scene.batch.mean(of_weight[None]).norm() / _LIFT
    # Each rank holds its own rows, of a loss that counts as one share of the whole.
    return (scene.batch.mean(gradient.square().sum()[None]) / scene.batch.group.size).sqrt() / _LIFT


def _log_code_usage(scene: Scene) -> None:
    indices = scene.outputs["indices"].flatten()
    counts = scene.reals.new_zeros(scene.generator.codes).index_add_(0, indices, scene.reals.new_ones(len(indices)))
    shares = scene.batch.mean(counts[None]) / len(indices)
    scene.logged["codes/used"] = (shares > 0).to(shares.dtype).mean()
    scene.logged["codes/perplexity"] = torch.special.entr(shares).sum().exp()
