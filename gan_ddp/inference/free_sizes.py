"""`torch.export` of the zoo's nets from images to images, for any batch, height and width."""

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from gan_ddp.backend.torch_internals import drop_input_guards


def export_with_free_sizes(generator: nn.Module, input_channels: int, stride: int) -> ExportedProgram:
    """Only for a net that never branches on its input's size, because the program's checks of that size are dropped.

    Tracing asks each feature map whether it is 1x1, to choose a memory layout, and would refuse ever after the sizes
    at which one is. For a U-Net, that is the very size that it was trained at.
    """
    example = torch.zeros(2, input_channels, 4 * stride + 9, 5 * stride + 11)
    program = torch.export.export(generator, (example,), dynamic_shapes=[dict.fromkeys((0, 2, 3), Dim.DYNAMIC)])
    drop_input_guards(program)
    for size, bounds in program.range_constraints.items():
        program.range_constraints[size] = type(bounds)(1, bounds.upper)
    return program
