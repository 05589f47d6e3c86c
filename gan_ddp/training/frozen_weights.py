"""Keeping some of a trained net's weights as they are."""

from collections.abc import Mapping, Sequence

from torch import nn

from gan_ddp.errors import UserError, suggest


def freeze_by_prefix(nets: Mapping[str, nn.Module], prefixes: Sequence[str]) -> None:
    """A prefix ends at a dot, so `generator.blocks.1` does not take in `generator.blocks.10`."""
    weights = {
        path: weight
        for name, net in nets.items()
        for path, weight in net.named_parameters(prefix=name, remove_duplicate=False)
    }
    for prefix in prefixes:
        stem = prefix.rstrip(".*")
        if not (chosen := [weight for path, weight in weights.items() if f"{path}.".startswith(f"{stem}.")]):
            known = {".".join(path.split(".")[: max(stem.count(".") + 1, 2)]) for path in weights}
            raise UserError(
                f"run.freeze has '{prefix}', and no weight's name begins so. {suggest(stem, sorted(known))}"
            )
        for weight in chosen:
            weight.requires_grad_(False)
    for name, net in nets.items():
        if not any(weight.requires_grad for weight in net.parameters()):
            raise UserError(f"run.freeze leaves the {name} nothing to train. Name only some of its layers.")


def freeze_first_layers(discriminator: nn.Module, count: int) -> None:
    """Freeze-D (Mo et al., 2020): stop training the first `count` layers, in the order in which D defines them."""
    if count == 0:
        return
    layers = _layers(discriminator)
    if count >= len(layers):
        raise UserError(
            f"run.freeze_d_layers is {count}, and the discriminator has {len(layers)} layers. "
            f"Leave at least one to train: set {len(layers) - 1} or fewer."
        )
    for layer in layers[:count]:
        for parameter in layer:
            parameter.requires_grad_(False)


def _layers(net: nn.Module) -> list[list[nn.Parameter]]:
    """Each weight matrix or kernel, with its bias and the normalisation that follows it."""
    by_module: dict[str, list[nn.Parameter]] = {}
    for name, parameter in net.named_parameters():
        # Spectral norm moves a layer's weight into a child module.
        owner = name.rpartition(".")[0].partition(".parametrizations.")[0]
        by_module.setdefault(owner, []).append(parameter)
    embeddings = {name for name, module in net.named_modules() if isinstance(module, nn.Embedding)}
    layers: list[list[nn.Parameter]] = []
    for owner, parameters in by_module.items():
        if owner in embeddings:  # New classes must stay free to learn.
            continue
        if not layers or any(parameter.ndim > 1 for parameter in parameters):
            layers.append([])
        layers[-1] += parameters
    return layers
