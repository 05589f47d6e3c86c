"""A generator as its weights, for gan_ddp and spandrel, as another library's folder, or as a graph."""

import inspect
import io
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from gan_ddp import console
from gan_ddp.config.registry import is_import_path
from gan_ddp.contracts import samples_of
from gan_ddp.errors import UserError, first_line, listing, require_extra, suggest
from gan_ddp.inference.diffusers_folder import diffusers_files
from gan_ddp.inference.free_sizes import export_with_free_sizes
from gan_ddp.inference.output import output_file, output_folder
from gan_ddp.inference.publishing import weights_of
from gan_ddp.inference.vocoder_files import transformers_files, write_own_format
from gan_ddp.models.audio.vocoder import Vocoder
from gan_ddp.storage.description import Description
from gan_ddp.storage.export_file import DESCRIPTION_KEY, encode_export, encode_pth
from gan_ddp.storage.loading import Model


class _Format(NamedTuple):
    write: Callable[..., None]  # Takes the model and the file, and `half` unless it is a graph.
    is_graph: bool = False


def export(model: Model, out: Path, half: bool = False, reverse: bool = False) -> None:
    """The suffix of `out` chooses the format."""
    suffix, model = out.suffix.lower(), replace(model, description=_without_paths(model.description))
    if not suffix:
        raise UserError(
            f"Cannot tell a format from the name '{out.name}'. End --out with one of: {', '.join(_FORMATS)}. "
            f"For a folder, add --format {' or '.join(_FOLDER_FORMATS)}."
        )
    is_graph = suffix in _FORMATS and _FORMATS[suffix].is_graph
    if reverse:
        if not is_graph or "reverse" not in inspect.signature(model.generator.forward).parameters:
            raise UserError(
                "--reverse is for a model of the task cycle, as .onnx or .pt2. A .safetensors holds both ways."
            )
        input_shape, item_shape = model.description.item_shape, model.input_shape
        turned = {"input_shape": input_shape, "item_shape": item_shape, "task": {"name": "cycle"}}
        description = model.description.model_copy(update=turned)
        model = Model(_Reversed(model.generator), description, model.device)
    if half and is_graph:
        raise UserError(f"--half is for .safetensors and .pth. Leave it out to write {suffix}.")
    if suffix == ".pth" and isinstance(model.generator, Vocoder):
        return write_own_format(model, out, half)
    with output_file(out, _FORMATS) as file:
        _FORMATS[suffix].write(model, file, **{} if is_graph else {"half": half})


def export_folder(model: Model, out: Path, library: str, half: bool = False) -> list[Path]:
    """The files that `library` loads a model from. Whatever else is in `out` stays."""
    if library not in _FOLDER_FORMATS:
        raise UserError(f"Unknown --format '{library}'. {suggest(library, _FOLDER_FORMATS)} A file needs no --format.")
    files = _FOLDER_FORMATS[library](model, half)
    with output_folder(out) as folder:
        for name, content in files.items():
            with folder.file(name) as file:
                file.write(content)
    variants = {path.name for name in files for path in out.glob(f"{Path(name).stem}.*")}
    if older := sorted(variants - files.keys()):
        console.warn(
            f"{out} also holds {listing(older)}, of an earlier model. Move that away, or {library} may load it."
        )
    return [out / name for name in files]


def _write_safetensors(model: Model, file: BinaryIO, half: bool) -> None:
    weights = weights_of(model)
    if weights.problem and model.description.task["name"] == "upscale":
        console.warn(f"Only gan_ddp will read this file, and not chaiNNer or ComfyUI: {weights.problem}.")
    file.write(encode_export(model.description, weights.state, half, private=weights.misleads))


def _write_pth(model: Model, file: BinaryIO, half: bool) -> None:
    if (weights := weights_of(model)).problem:
        raise UserError(
            f"A .pth is for chaiNNer and ComfyUI, and they could not use this model: {weights.problem}. "
            "Export .onnx or .safetensors, or train an upscaler with --config compact."
        )
    file.write(encode_pth(weights.state, half))


def _without_paths(description: Description) -> Description:
    """They tell of this machine, and lead nowhere on another. A backbone is downloaded there instead."""

    def portable(key: str, value: Any) -> Any:
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = {name: portable(f"{key}.{name}", item) for name, item in items if f"{key}.{name}" not in weights}
            return inner if isinstance(value, dict) else list(inner.values())
        if isinstance(value, str) and (value.startswith(("/", "~/")) or ("/" in value and os.access(value, os.F_OK))):
            console.warn(f"{key} is a path. The export holds only '{Path(value).name}', in the working folder.")
            return Path(value).name
        return value

    names = {"model.args.backbone_weights": description.name, "task.weights": description.task["name"]}
    names["model.discriminator.args.backbone_weights"] = (description.discriminator or {"name": ""})["name"]
    weights = [key for key, name in names.items() if not is_import_path(name)]
    args, task = portable("model.args", description.args), portable("task", description.task)
    beside = portable("model.discriminator", description.discriminator)
    return description.model_copy(update={"args": args, "task": task, "discriminator": beside})


class _Reversed(nn.Module):
    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator, self.stride = generator, getattr(generator, "stride", 1)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.generator(images, reverse=True)


class _AsCalled(nn.Module):
    """A user's G, whose `labels` may have no default, and which may give more than its samples."""

    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator = generator
        self.eval()

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        return samples_of(self.generator, z, labels)


class _ThroughTask(nn.Module):
    """A user's task with its G. It takes what `prepare` gives G, so that whoever calls it chooses that."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.generator, self.task = model.generator, model.own_task
        self._batch = batch = model.prepare(torch.zeros(3, *model.input_shape))
        given = {"inputs": batch.reals if batch.condition is None else batch.condition, "z": batch.latents}
        self.example = {name: each.clone() for name, each in (given | batch.extras).items() if each is not None}
        self._reals_are_inputs = batch.condition is None or model.description.input_shape is None
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        given = dict(zip(self.example, tensors, strict=True))
        inputs, latents, blank = given.pop("inputs"), given.pop("z", self._batch.latents), self._batch.reals[:1]
        reals = inputs if self._reals_are_inputs else blank.expand(inputs.shape[0], *blank.shape[1:])
        condition = None if self._batch.condition is None else inputs
        assert self.task is not None
        return self.task.infer(
            self.generator, replace(self._batch, reals=reals, condition=condition, latents=latents, extras=given)
        )


def _trace(model: Model) -> tuple[ExportedProgram, list[str]]:
    """The graph of `G(z)`, `G(z, labels)` or `G(images)` for any batch, height and width, and its inputs' names."""
    # A batch of 1 would be taken for a constant.
    example = (
        {"z": torch.zeros(3, model.latent_dim)} if model.from_noise else {"inputs": torch.zeros(3, *model.input_shape)}
    )
    if label := model.description.label:
        example["labels"] = label.in_turn(torch.arange(3))
    net, is_own = model.generator, is_import_path(model.description.name)
    if model.own_task is not None:
        net = _ThroughTask(model)
        example = net.example
    elif is_own:
        net = _AsCalled(net)
    batch, free = torch.export.Dim("batch"), torch.export.Dim.AUTO
    sizes = tuple({0: batch, **dict.fromkeys(range(2, each.ndim), free)} for each in example.values())
    try:
        if not getattr(net, "is_convolutional", True):  # A graph would keep the branches that one size takes.
            console.warn(f"This net's graph takes one image of {'x'.join(map(str, model.input_shape[1:]))} only.")
            return torch.export.export(net, (example["inputs"][:1],)), [*example]
        if net is model.generator and not model.from_noise and len(model.input_shape) == 3:
            return export_with_free_sizes(net, model.input_shape[0], getattr(net, "stride")), [*example]  # noqa: B009
        shapes = (sizes,) if model.own_task is not None else sizes
        return torch.export.export(net, tuple(example.values()), dynamic_shapes=shapes), [*example]
    except RuntimeError as error:
        raise _cannot_export("torch.export cannot trace", error) from error


def _write_program(model: Model, file: BinaryIO) -> None:
    """By way of memory, as torch's writer aborts the process when the disk is full."""
    extra_files = {DESCRIPTION_KEY: model.description.model_dump_json(exclude={"history"})}
    torch.export.save(_without_stack_traces(_trace(model)[0]), content := io.BytesIO(), extra_files=extra_files)
    file.write(content.getbuffer())


def _without_stack_traces(program: ExportedProgram) -> ExportedProgram:
    """They hold this machine's paths."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
    return program


def _write_onnx(model: Model, file: BinaryIO) -> None:
    for module in ("onnx", "onnxscript"):
        require_extra(module, "onnx", "Export to ONNX")
    traced, inputs = _trace(model)
    output = "images" if model.description.is_images else "samples"
    try:
        program: Any = torch.onnx.export(
            _without_stack_traces(traced), input_names=inputs, output_names=[output], verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise _cannot_export("ONNX cannot express", error.__cause__ or error) from error
    shape = program.model.graph.inputs[0].shape
    axes = zip(shape, ("batch", "channels", *(["length"] if len(shape) == 3 else ["height", "width"])), strict=False)
    program.rename_axes({axis.value: name for axis, name in axes if not isinstance(axis, int)})
    program.model.metadata_props[DESCRIPTION_KEY] = model.description.model_dump_json(exclude={"history"})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    file.write(program.model_proto.SerializeToString())


def _cannot_export(what: str, error: BaseException) -> UserError:
    reason = first_line(error)
    return UserError(f"{what} this generator ({reason}). Change that part of its forward, or export .safetensors.")


_FORMATS = {
    ".safetensors": _Format(_write_safetensors),
    ".onnx": _Format(_write_onnx, is_graph=True),
    ".pt2": _Format(_write_program, is_graph=True),
    ".pth": _Format(_write_pth),
}
# By `--format`. Each takes the model and `half`, and gives the files' contents by name or refuses the model.
_FOLDER_FORMATS: dict[str, Callable[[Model, bool], dict[str, bytes]]] = {
    "diffusers": diffusers_files,
    "transformers": transformers_files,
}
