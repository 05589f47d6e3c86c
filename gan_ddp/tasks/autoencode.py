"""From an image to itself, through a narrow code (Esser et al., arXiv:2012.09841)."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import l1_loss

from gan_ddp.config.schema import DataConfig, NonNegative
from gan_ddp.contracts import call, is_autoencoder, samples_of
from gan_ddp.data import TrainingSet, open_crops
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.fidelity import Backbone, FidelityTask
from gan_ddp.tasks.scene import Scene

_LIFT = 1024.0  # Keeps the gradients of means above what fp16 can hold.
_OFFER = (
    "G(images) must return (reconstructions, {'kl': the batch's mean}), or 'commitment' for a codebook. "
    "To be given noise, it takes (images, noise, with_terms) and has code_shape(height, width)."
)


class Autoencode(FidelityTask):
    """With `summed`, the reconstruction error is summed over a sample's values, as the KL term is.

    Where `kl` or `commitment` is set, G must give a term for its codes. Otherwise it may.
    """

    def __init__(
        self,
        perceptual: NonNegative = 1.0,
        kl: NonNegative | None = None,
        commitment: NonNegative | None = None,
        adversarial: NonNegative = 0.5,
        adaptive: bool = True,
        summed: bool = False,
        backbone: Backbone = "vgg16",
        weights: str | None = None,
    ) -> None:
        super().__init__(backbone, weights, loss_needs_it=perceptual > 0)
        self._asked = {name: each for name, each in {"kl": kl, "commitment": commitment}.items() if each is not None}
        self.perceptual, self.code_weights = perceptual, {"kl": 1e-6, "commitment": 1.0} | self._asked
        self.adversarial, self.adaptive, self.summed = adversarial, adaptive, summed

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_crops(config, group, dataset)

    def prepare(self, G: Any, batch: Batch) -> Batch:
        is_gaussian = is_autoencoder(G) and not hasattr(G, "codes")
        if is_gaussian and not hasattr(G, "code_shape"):
            raise UserError("The generator needs code_shape(height, width): the shape of one image's noise.")
        noise = {"noise": batch.draws.normal(*G.code_shape(*batch.reals.shape[2:]))} if is_gaussian else {}
        return replace(batch, condition=batch.reals, extras=noise)

    def generate(self, G: Any, batch: Batch) -> Any:
        if is_autoencoder(G):
            output = G(batch.reals, batch.extras.get("noise"), with_terms=True)
        else:
            output = call(G, batch.reals, None)
        match output:
            case Tensor() | tuple((Tensor(), Mapping())):
                return output
        parts = ", ".join(type(each).__name__ for each in (output if isinstance(output, tuple) else [output]))
        raise UserError(f"The generator gave ({parts}). {_OFFER} A diffusers VAE's folder goes in run.init_from.")

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        factor = self._sum_factor(scene)
        terms = {"l1": factor * l1_loss(scene.fakes, scene.reals)}
        if self.perceptual and self.lpips:
            terms["perceptual"] = factor * self.perceptual * self.lpips(scene.fakes, scene.reals).mean()
        if "indices" in scene.outputs:
            _log_code_usage(scene)
        given = {name: scene.outputs[name] for name in self.code_weights if name in scene.outputs}
        if not given and (name := next(filter(self._asked.get, self._asked), None)):
            raise UserError(f"The generator gives no '{name}' term. {_OFFER} If it has none, set task.{name}=0.")
        # That of a frozen encoder is a constant.
        return terms | {name: self.code_weights[name] * term for name, term in given.items() if term.requires_grad}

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
    """The norm of a loss's gradient for G's last weight, over all ranks."""
    (gradient,) = torch.autograd.grad(loss * _LIFT, scene.fakes, retain_graph=True)
    if "last_input" in scene.outputs:
        of_weight = scene.generator.last_weight_gradient(scene.outputs["last_input"], gradient)
    else:
        (of_weight,) = torch.autograd.grad(scene.fakes, _last_weight(scene.fakes), gradient, retain_graph=True)
    return scene.batch.mean(of_weight[None]).norm() / _LIFT


def _last_weight(outputs: Tensor) -> Tensor:
    """The trained kernel or matrix that is the fewest operations away from them."""
    nodes, seen = deque([outputs.grad_fn]), set()
    while nodes:
        if (node := nodes.popleft()) is not None and node not in seen:
            if (weight := getattr(node, "variable", None)) is not None and weight.ndim > 1:
                return weight
            seen.add(node)
            nodes.extend(earlier for earlier, _ in reversed(node.next_functions))  # A layer's weight before its input.
    raise UserError("The generator trains no kernel or matrix to measure its gradients at. Set task.adaptive=false.")


def _log_code_usage(scene: Scene) -> None:
    indices = scene.outputs["indices"].flatten()
    counts = scene.reals.new_zeros(scene.generator.codes).index_add_(0, indices, scene.reals.new_ones(len(indices)))
    shares = scene.batch.mean(counts[None]) / len(indices)
    scene.logged["codes/used"] = (shares > 0).to(shares.dtype).mean()
    scene.logged["codes/perplexity"] = torch.special.entr(shares).sum().exp()
