"""A function of tensors as a flat graph of aten calls, with no autograd and no Python left in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from gan_ddp.backend.torch_internals import one_fake_mode

aten = torch.ops.aten
Values = dict[fx.Node, Tensor]
_PLAIN_NOISE = {aten.rand.default, aten.randn.default, aten.randint.default, aten.randint.low}


@dataclass
class _Piece:
    inputs: list[fx.Node]
    function: Callable[..., Sequence[Tensor]]
    outputs: list[fx.Node]


class Program:
    """`function(inputs)` gives a list of results for each stage, and a stage ends with the last of its results.

    The stages run one by one, so an optimizer can step between them. `state`, and any other tensor that the function
    reaches, is read and updated in place.
    """

    def __init__(
        self, function: Callable[[list[Tensor]], list[list[Tensor]]], inputs: list[Tensor], state: list[Tensor]
    ) -> None:
        counts: list[int] = []

        def flattened(tensors: list[Tensor]) -> list[Tensor]:
            stages = function(tensors[: len(inputs)])
            counts.extend(map(len, stages))
            return [result for stage in stages for result in stage]

        # As an input, `state` cannot be read into Python unnoticed.
        with torch.autograd.set_multithreading_enabled(False), one_fake_mode():
            module = make_fx(flattened)([*inputs, *state])
        placeholders = module.graph.find_nodes(op="placeholder")
        self._inputs = placeholders[: len(inputs)]
        self.held = dict(zip(placeholders[len(inputs) :], map(Tensor.detach, state), strict=True)) | _tidy(module)
        self.calls = [node for node in module.graph.nodes if node.op == "call_function"]
        self.code = [node.format_node() for node in self.calls]

        results = iter(cast(list[fx.Node], module.graph.output_node().args[0]))
        self._results: list[list[fx.Node]] = [list(islice(results, count)) for count in counts]
        ends = [self.calls.index(stage[-1]) + 1 for stage in self._results]
        self._stage_calls = [self.calls[start:end] for start, end in pairwise([0, *ends])]
        self._stages = [[_cut(calls)] for calls in self._stage_calls]

    def start(self, inputs: Sequence[Tensor]) -> Values:
        return self.held | dict(zip(self._inputs, inputs, strict=True))

    def run(self, stage: int, values: Values) -> list[Tensor]:
        """What later stages need stays in `values`."""
        for piece in self._stages[stage]:
            values.update(zip(piece.outputs, piece.function(*(values[node] for node in piece.inputs)), strict=True))
        results = [values[node] for node in self._results[stage]]
        later = {node for pieces in self._stages[stage + 1 :] for piece in pieces for node in piece.inputs}
        for node in values.keys() - later - {node for each in self._results[stage + 1 :] for node in each}:
            del values[node]
        return results

    def compile(self) -> None:
        """The compiler's own random numbers would differ from eager's, so noise is drawn ahead of the compiled code."""
        for stage, calls in enumerate(self._stage_calls):
            noise = [node for node in calls if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
            movable = all(node.target in _PLAIN_NOISE for node in noise)
            ahead = noise if movable else []
            body = _cut([node for node in calls if node not in ahead])
            options: dict[str, Any] = {"fallback_random": not movable}
            body.function = torch.compile(body.function, fullgraph=True, dynamic=False, options=options)
            self._stages[stage] = [_cut(ahead), body]


def _tidy(module: fx.GraphModule) -> Values:
    """Drop what only autograd and the profiler needed, and return the tensors that the graph has closed over."""
    first_use: dict[int, fx.Node] = {}
    for node in list(module.graph.nodes):
        same = node
        if node.op == "get_attr":
            same = first_use.setdefault(id(getattr(module, node.target)), node)
        elif node.target is aten.detach.default:
            same = node.args[0]
        if same is not node:
            node.replace_all_uses_with(same)
            module.graph.erase_node(node)
    for node in reversed(list(module.graph.nodes)):
        if getattr(node.target, "namespace", None) == "profiler":
            module.graph.erase_node(node)
    return {node: getattr(module, str(node.target)).detach() for node in first_use.values()}


def _cut(calls: list[fx.Node]) -> _Piece:
    """Some calls as a function of their own."""
    inside = set(calls)
    inputs = list({used: None for node in calls for used in node.all_input_nodes if used not in inside})
    outputs = [node for node in calls if any(user not in inside for user in node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in calls:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return _Piece(inputs, fx.GraphModule(torch.nn.Module(), graph), outputs)
