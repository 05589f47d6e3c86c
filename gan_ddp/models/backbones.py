"""Pretrained nets whose features tell how alike two images look. Layers are named as VGG's are, for all of them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.errors import UserError, require_extra, suggest
from gan_ddp.files.pickles import load_state_dict
from gan_ddp.models.soundness import require_finite

VGG_DEPTHS = {"vgg19": (2, 2, 4, 4, 4), "vgg16": (2, 2, 3, 3, 3)}  # Convolutions in each stage.
_RESNET, _DINOV2 = "resnet18.a1_in1k", "facebook/dinov2-small"
_DINOV2_BLOCKS = (1, 3, 6, 9, 12)  # Where each stage ends.


class Backbone(nn.Module):
    """Maps ImageNet-normalised images to one feature map for each of `layers`, and holds no later layer.

    Any but VGG has `gains`, one a layer. With them, the features of a photo and of its bicubic x4 restoration
    differ by about 1 on average, which is the order that the recipes' weights for VGG expect.
    """

    gains: list[float]

    def fused(self) -> Self:
        """The same function in eval mode, in fewer layers."""
        return self


def imagenet_statistics() -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each colour, for pixels in [-1, 1]."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return 2 * mean - 1, 2 * deviation


def build_backbone(name: str, layers: Sequence[str], weights: str | None) -> Backbone:
    """`weights` is a local copy, in place of the download."""
    known = [*VGG_DEPTHS, "resnet18", "dinov2"]
    if name not in known:
        raise UserError(f"Unknown backbone '{name}'. {suggest(name, known)}")
    for layer in layers:
        if not re.fullmatch(r"(conv|relu)([12]_[12]|[345]_[1-4])", layer):
            raise UserError(f"VGG has no layer '{layer}'. Use conv1_1 to conv5_4, or relu1_1 to relu5_4.")
    path = None if weights is None else Path(weights).expanduser()
    if path is not None and not path.exists():
        raise UserError(f"The backbone's weights are not at {path}. Correct the path.")
    stages = [int(layer[4]) - 1 for layer in layers]
    with torch.random.fork_rng([]):  # The libraries draw first weights, which must not move a run's random numbers.
        kind = ResNet if name == "resnet18" else Dinov2
        backbone = VGG(name, layers, path) if name in VGG_DEPTHS else kind(stages, path)
    require_finite(backbone, str(path or name))
    return backbone


class VGG(Backbone):
    def __init__(self, name: str, layers: Sequence[str], path: Path | None) -> None:
        from huggingface_hub import hf_hub_download
        from torchvision import models

        super().__init__()
        self.taps = [_vgg_index(layer, VGG_DEPTHS[name]) for layer in layers]
        self.gains = [1.0] * len(layers)
        with torch.device("meta"):
            self.features: nn.Sequential = models.get_model(name).get_submodule("features")[: max(self.taps) + 1]
        repository = f"timm/{name}.tv_in1k"  # torchvision's weights, under its names.
        with _loading(name, path, f"model.safetensors from huggingface.co/{repository}"):
            state = load_state_dict(path or Path(hf_hub_download(repository, "model.safetensors")))
            self.load_state_dict({key: state[key].float() for key in self.state_dict()}, assign=True)

    def forward(self, x: Tensor) -> list[Tensor]:
        tapped = {}
        for index, layer in enumerate(self.features):
            # torchvision's ReLU works in place, and would spoil a tap just before it.
            x = F.relu(x) if index - 1 in tapped and isinstance(layer, nn.ReLU) else layer(x)
            if index in self.taps:
                tapped[index] = x
        return [tapped[index] for index in self.taps]


def _vgg_index(layer: str, depths: Sequence[int]) -> int:
    """The place in torchvision's `features`. VGG16 has no fourth convolutions, and gives its third."""
    stage, number = int(layer[4]) - 1, int(layer[6])
    convolutions_before = sum(depths[:stage]) + min(number, depths[stage]) - 1
    return 2 * convolutions_before + stage + layer.startswith("relu")


class ResNet(Backbone):
    _GAINS = (3.0, 1.0, 1.3, 1.6, 2.9)

    def __init__(self, stages: list[int], path: Path | None) -> None:
        require_extra("timm", "timm", "The backbone 'resnet18'")
        import timm

        super().__init__()
        self.taps, self.gains = stages, [self._GAINS[stage] for stage in stages]
        with _loading("resnet18", path, f"model.safetensors from huggingface.co/timm/{_RESNET}"):
            net: Any = timm.create_model(_RESNET, pretrained=path is None)
            if path is not None:
                net.load_state_dict(load_state_dict(path))
        stem, first = nn.Sequential(net.conv1, net.bn1, net.act1), nn.Sequential(net.maxpool, net.layer1)
        self.stages = nn.ModuleList([stem, first, net.layer2, net.layer3, net.layer4][: max(stages) + 1])

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = [x := stage(x) for stage in self.stages]
        return [outputs[stage] for stage in self.taps]

    def fused(self) -> Self:
        for owner in list(self.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(owner.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    owner.add_module(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                    owner.add_module(norm_name, nn.Identity())
        return self


class Dinov2(Backbone):
    _GAINS = (2.1, 2.2, 1.9, 1.7, 1.7)

    def __init__(self, stages: list[int], path: Path | None) -> None:
        super().__init__()
        self.taps = [_DINOV2_BLOCKS[stage] - 1 for stage in stages]
        self.gains = [self._GAINS[stage] for stage in stages]
        # The fused attention has no second derivative, which a gradient penalty needs.
        net = load_dinov2(_DINOV2, path, attn_implementation="eager")
        self.patch = net.config.patch_size
        self.embeddings, self.blocks = net.embeddings, net.encoder.layer[: max(self.taps) + 1]

    def forward(self, x: Tensor) -> list[Tensor]:
        rows, columns = (round(side / self.patch) for side in x.shape[2:])
        tokens = self.embeddings(F.interpolate(x, (rows * self.patch, columns * self.patch), mode="bilinear"))
        outputs = []
        for block in self.blocks:
            result = block(tokens)
            outputs.append(tokens := result[0] if isinstance(result, tuple) else result)  # Tuples before version 5.
        patches = [F.layer_norm(outputs[index][:, 1:], tokens.shape[2:]) for index in self.taps]
        return [layer.transpose(1, 2).unflatten(2, (rows, columns)) for layer in patches]


def load_dinov2(repository: str, path: Path | None, **options: Any) -> Any:
    require_extra("transformers", "dinov2", "DINOv2")
    from transformers import Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    source = repository if path is None else str(path if path.is_dir() else path.parent)
    with _loading("dinov2", path, f"config.json and model.safetensors from huggingface.co/{repository}"):
        net, report = Dinov2Model.from_pretrained(source, use_safetensors=True, output_loading_info=True, **options)
        if report["missing_keys"]:
            raise ValueError("it holds another kind of model")
    return net


@contextmanager
def _loading(name: str, path: Path | None, origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each hub client and file reader has errors of its own.
        reason = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(". ")[:200]
        failure = f"Cannot download the weights of '{name}'" if path is None else f"{path} is not '{name}'"
        raise UserError(f"{failure} ({reason}). Get {origin} on another machine.") from error


@contextmanager
def naming_the_mend(mend: str) -> Iterator[None]:
    """Only the caller knows which of its settings choose a backbone and its weights."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error}{'' if str(error).endswith(('.', '?')) else '.'} {mend}") from error
