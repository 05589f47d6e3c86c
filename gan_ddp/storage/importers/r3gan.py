"""The `.pkl` of R3GAN's own trainer."""

from gan_ddp.storage.description import StoredModel
from gan_ddp.storage.importers.conversion import Plan, checked_side, convert, width_arguments
from gan_ddp.storage.importers.nets import ForeignNet

_STAGE, _EMBEDDING = "Model.MainLayers.{}.Layers", "Model.EmbeddingLayer.weight"
_IN_BLOCK = {
    "expand.weight": "LinearLayer1.Layer.weight",
    "expand.bias": "NonLinearity1.Bias",
    "mix.weight": "LinearLayer2.Layer.weight",
    "mix.bias": "NonLinearity2.Bias",
    "contract.weight": "LinearLayer3.Layer.weight",
}


def read(G: ForeignNet, D: ForeignNet) -> StoredModel:
    G.expect_bilinear(r".+\.Kernel")
    levels = 1 + max((int(match[1]) for match in G.matches(r"Model\.MainLayers\.(\d{1,2})\..+")), default=0)
    side, stages = checked_side(2 << levels), [_STAGE.format(level) for level in range(levels)]
    G.expect("img_resolution", side)
    widths = [len(G[f"{stage}.1.LinearLayer3.Layer.weight"]) for stage in stages]
    mixes = [G[f"{stage}.1.LinearLayer2.Layer.weight"].shape for stage in stages]
    blocks = [G.count(stage + ".{}.LinearLayer3.Layer.weight", first=1) for stage in stages]
    args = width_arguments(widths)
    args |= {"expansion": mixes[0][0] // widths[0], "blocks": _one_or_all(blocks)}
    args["group_size"] = _one_or_all([shape[1] for shape in mixes])
    args["latent_dim"] = G[f"{stages[0]}.0.LinearLayer.weight"].shape[1]

    places = {"basis": f"{stages[0]}.0.Basis", "project": f"{stages[0]}.0.LinearLayer"}
    plan, classes = Plan(G, args, places | {"to_image": "Model.AggregationLayer.Layer"}), 0
    for level, stage in enumerate(stages):
        plan.places[f"transitions.{level - 1}"] = f"{stage}.0.LinearLayer.Layer"
        for block in range(blocks[level]):
            plan.places |= _block(f"stages.{level}.{block}", f"{stage}.{block + 1}")
    if G.has(_EMBEDDING):
        args["embedding_dim"], classes = _embed(plan)
        args["latent_dim"] -= args["embedding_dim"]
    shape = side, len(G["Model.AggregationLayer.Layer.weight"]), classes
    return convert("r3gan", shape, plan, (lambda: _discriminator(D, blocks[::-1])) if D.tensors else None)


def _discriminator(D: ForeignNet, blocks: list[int]) -> Plan:
    """It mirrors G. Their stages end with a change of width, and ours begin with it."""
    D.expect_bilinear(r".+\.Kernel")
    last = f"{_STAGE.format(len(blocks) - 1)}.{blocks[-1]}"
    places = {"from_image": "Model.ExtractionLayer.Layer", "basis": f"{last}.Basis", "score": f"{last}.LinearLayer"}
    plan = Plan(D, {}, places)
    for level, count in enumerate(blocks):
        plan.places[f"stages.{level + 1}.0"] = f"{_STAGE.format(level)}.{count}.LinearLayer.Layer"
        for block in range(count):
            plan.places |= _block(f"stages.{level}.{block + 1}", f"{_STAGE.format(level)}.{block}")
    if D.has(_EMBEDDING):
        plan.args["projection_dim"], _ = _embed(plan)
    return plan


def _block(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{our_name}": f"{theirs}.{their_name}" for our_name, their_name in _IN_BLOCK.items()}


def _embed(plan: Plan) -> tuple[int, int]:
    """Add the class embedding to a plan. Returns its length and the number of classes."""
    plan.places["embed.weight"], plan.computed["embed.weight"] = _EMBEDDING, plan.net[_EMBEDDING].T
    length, classes = plan.net[_EMBEDDING].shape
    return length, classes


def _one_or_all(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values
