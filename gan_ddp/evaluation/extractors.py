"""Feature extractors: what turns samples into the vectors that the metrics compare."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.config.registry import import_object, is_import_path
from gan_ddp.data.pixels import first_colours, to_uint8
from gan_ddp.errors import UserError, require_extra, suggest
from gan_ddp.files.pickles import load_state_dict
from gan_ddp.models.backbones import build_backbone, imagenet_statistics, load_dinov2, naming_the_mend
from gan_ddp.models.soundness import require_finite

_DINOV2_MODELS = {"dinov2": "facebook/dinov2-small"} | {
    f"dinov2-{size}": f"facebook/dinov2-{size}" for size in ("small", "base", "large", "giant")
}
_STANDARD_INCEPTION_SHA256_PREFIX = "6726825d"
_TO_224 = "antialiased bicubic to 224x224"
_PIXEL_SIDE, _MOST_RAW_VALUES = 16, 1024


@dataclass(frozen=True)
class Extractor:
    """`extract` maps a batch, as the nets have it, to N x F."""

    name: str
    resizing: str
    extract: Callable[[Tensor], Tensor]
    weights_digest: str | None = None
    classifier: Tensor | None = None  # Classes x F, for the Inception Score.
    is_standard_inception: bool = False


def build_extractor(name: str, weights: str | None, is_images: bool, device: torch.device) -> Extractor:
    known = ["pixels", "inception", "resnet18", *_DINOV2_MODELS]
    if name not in known and not is_import_path(name):
        raise UserError(f"Unknown feature extractor '{name}'. {suggest(name, known)}")
    path = None if weights is None else Path(weights).expanduser()
    if path is not None and not path.exists():
        raise UserError(f"The feature extractor's weights are not at {path}. Correct eval.weights or --weights.")
    if name == "pixels":
        if path is not None:
            raise UserError(
                "The 'pixels' features take no weights. Name their extractor in eval.features or --features."
            )
        resizing = f"area average to at most {_PIXEL_SIDE}x{_PIXEL_SIDE}"
        resizing = resizing if is_images else f"average to at most {_MOST_RAW_VALUES} values"
        return Extractor(name, resizing, partial(pixels, is_images=is_images))
    if is_import_path(name):
        return _own_module(name, path, device)
    if not is_images:
        raise UserError(f"The '{name}' features are for images, and this data is not. Use 'pixels' or your own module.")
    with naming_the_mend("eval.features=pixels, or --features pixels, needs neither a download nor an extra."):
        if name in _DINOV2_MODELS:
            return _dinov2(name, path, device)
        return _inception(path, device) if name == "inception" else _resnet(weights, device)


def pixels(batch: Tensor, is_images: bool = True) -> Tensor:
    """The samples themselves, averaged down to a size at which the metrics are quick."""
    if is_images:
        size = [min(side, _PIXEL_SIDE) for side in batch.shape[2:]]
        return F.adaptive_avg_pool2d(batch.float(), (size[0], size[1])).flatten(1)
    values = batch.float().reshape(len(batch), -1)
    return F.adaptive_avg_pool1d(values, min(values.shape[1], _MOST_RAW_VALUES))


def _inception(path: Path | None, device: torch.device) -> Extractor:
    require_extra("torch_fidelity", "inception", "The 'inception' feature extractor")
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    if path is None:
        try:
            state = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Cannot get the Inception weights ({error}). Download {URL_INCEPTION_V3} on another machine, "
                "and give its path as eval.weights or --weights."
            ) from error
    else:
        state = _read_weights(path)
    # torch-fidelity would unpickle a file without restriction, so it gets our own copy of the tensors instead.
    copy = io.BytesIO()
    torch.save(state, copy)
    copy.seek(0)
    try:
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], copy).to(device)
    except RuntimeError as error:
        raise UserError(f"{path} does not hold weights for this Inception. Use {URL_INCEPTION_V3}.") from error
    is_standard = path is None or _sha256(path).startswith(_STANDARD_INCEPTION_SHA256_PREFIX)
    if not is_standard:
        console.warn(
            f"{path} is not the standard Inception file, so no score is called FID or compares with a paper's."
        )
    return Extractor(
        "inception",
        "TensorFlow 1 bilinear to 299x299",
        lambda images: network(to_uint8(first_colours(images)).expand(-1, 3, -1, -1))[0],
        _digest(network),
        network.fc.weight,
        is_standard,
    )


def _dinov2(name: str, path: Path | None, device: torch.device) -> Extractor:
    with naming_the_mend("eval.weights or --weights takes their folder."):
        network = load_dinov2(_DINOV2_MODELS[name], path).to(device, torch.float32).eval()
    label = _DINOV2_MODELS[name] if path is None else "dinov2"  # The digest tells which, and the path is private.
    return Extractor(label, _TO_224, lambda images: network(_as_imagenet(images)).pooler_output, _digest(network))


def _resnet(weights: str | None, device: torch.device) -> Extractor:
    with naming_the_mend("eval.weights or --weights takes a local file."):
        network = build_backbone("resnet18", ["relu5_3"], weights).to(device).eval()
    return Extractor(
        "resnet18", _TO_224, lambda images: network(_as_imagenet(images))[0].mean((2, 3)), _digest(network)
    )


def _as_imagenet(images: Tensor) -> Tensor:
    mean, deviation = (each.to(images.device) for each in imagenet_statistics())
    return (
        F.interpolate(first_colours(images), (224, 224), mode="bicubic", antialias=True).clamp(-1, 1) - mean
    ) / deviation


def _own_module(name: str, path: Path | None, device: torch.device) -> Extractor:
    factory = import_object(name)
    try:
        network = factory if isinstance(factory, nn.Module) else factory()
    except TypeError as error:
        raise UserError(f"The feature extractor '{name}' must be callable with no arguments: {error}.") from error
    if not isinstance(network, nn.Module):
        raise UserError(f"The feature extractor '{name}' must return an nn.Module, not {type(network).__name__}.")
    if path is not None:
        try:
            network.load_state_dict(_read_weights(path))
        except RuntimeError as error:
            raise UserError(f"{path} does not fit '{name}': {' '.join(str(error).split())[:300]}") from error
    network.to(device).eval()

    def extract(batch: Tensor) -> Tensor:
        features = network(batch)
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(batch):
            raise UserError(f"The feature extractor '{name}' must return one tensor, with a row for each sample.")
        return features.flatten(1)

    return Extractor(name, "none", extract, _digest(network))


def _read_weights(path: Path) -> dict[str, Any]:
    try:
        return load_state_dict(path)
    except Exception as error:  # Damaged bytes surface as almost any exception.
        raise UserError(f"{path} is not a state dict of plain tensors. Give a .pth or .safetensors file.") from error


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(network: nn.Module) -> str:
    require_finite(network, "the feature extractor")
    digest = hashlib.sha256()
    for tensor in [*network.parameters(), *network.buffers()]:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
