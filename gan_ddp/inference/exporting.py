"""A generator as one file: safetensors for gan_ddp, and ONNX or `torch.export` for programs without its code."""

from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from gan_ddp.errors import UserError, first_line, require_extra
from gan_ddp.inference.output import output_file
from gan_ddp.stored.export_file import DESCRIPTION_KEY, encode_export
from gan_ddp.stored.loading import Model


def export(model: Model, out: Path, half: bool = False) -> None:
    """The suffix of `out` chooses the format."""
    with output_file(out, (".safetensors", ".onnx", ".pt2")) as file:
        if out.suffix == ".safetensors":
            file.write(encode_export(model.description, model.generator.state_dict(), half))
        elif half:
            raise UserError(f"--half is for .safetensors. Leave it out to write {out.suffix}.")
        elif out.suffix == ".onnx":
            _write_onnx(model, file)
        else:
            torch.export.save(_trace(model), file, extra_files={DESCRIPTION_KEY: model.description.model_dump_json()})


def _trace(model: Model) -> ExportedProgram:
    """The graph of `G(z)` or `G(z, labels)`, for any batch size."""
    example = [torch.zeros(3, model.latent_dim)]  # A batch of 1 would be taken for a constant.
    if model.description.class_names:
        example.append(torch.zeros(3, dtype=torch.int64))
    batch = torch.export.Dim("batch")
    try:
        return torch.export.export(model.generator, tuple(example), dynamic_shapes=[{0: batch} for _ in example])
    except RuntimeError as error:
        raise _cannot_export("torch.export cannot trace", error) from error


def _write_onnx(model: Model, file: BinaryIO) -> None:
    for module in ("onnx", "onnxscript"):
        require_extra(module, "onnx", "Export to ONNX")
    inputs = ["z", "labels"] if model.description.class_names else ["z"]
    output = "images" if model.description.is_images else "samples"
    try:
        program: Any = torch.onnx.export(_trace(model), input_names=inputs, output_names=[output], verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise _cannot_export("ONNX cannot express", error.__cause__ or error) from error
    program.rename_axes({program.model.graph.inputs[0].shape[0].value: "batch"})
    program.model.metadata_props[DESCRIPTION_KEY] = model.description.model_dump_json()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    file.write(program.model_proto.SerializeToString())


def _cannot_export(what: str, error: BaseException) -> UserError:
    reason = first_line(error)
    return UserError(f"{what} this generator ({reason}). Change that part of its forward, or export .safetensors.")
