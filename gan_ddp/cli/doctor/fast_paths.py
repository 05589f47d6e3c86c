"""Each fast path against its plain form. A check describes what it found, or raises."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.config.schema import OptimizerConfig
from gan_ddp.models.ops.blurring import FORMS, Call, Filter
from gan_ddp.models.ops.convolution import conv2d
from gan_ddp.models.ops.resampling import conv_then_pool, upsample_then_conv
from gan_ddp.strategies.optimizers import DEFAULT_BETAS, optimizer_factory
from gan_ddp.strategies.stepping import LARGE_WEIGHT, GuardedOptimizer
from gan_ddp.training.kernels import find_fault, time_forms
from gan_ddp.training.machine import has_native_bf16

Layer = Callable[[Tensor, Tensor], Tensor]


class Mismatch(Exception):
    pass


def layers(device: torch.device) -> str:
    """Values, gradients and a penalty's gradients, against stock operators in float64 on the CPU."""
    halve = {"stride": 2, "padding": 1}
    cases: dict[str, tuple[Layer, Layer, int, int]] = {
        "3x3": (partial(conv2d, padding=1), partial(F.conv2d, padding=1), 16, 3),
        "halving": (partial(conv2d, **halve), partial(F.conv2d, **halve), 96, 4),  # type: ignore[arg-type]
        "doubling": (partial(conv2d, **halve, transposed=True), partial(F.conv_transpose2d, **halve), 3, 4),  # type: ignore[arg-type]
        "upsampling": (
            partial(upsample_then_conv, bias=None),
            lambda x, weight: F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=1),
            16,
            3,
        ),
        "pooling": (partial(conv_then_pool, bias=None), lambda x, w: F.avg_pool2d(F.conv2d(x, w, padding=1), 2), 16, 3),
    }
    tolerances = {torch.float32: 1e-2 if device.type == "cuda" else 1e-4}  # A GPU may round to TF32.
    tolerances |= {torch.bfloat16: 5e-2} if has_native_bf16(device) else {}
    worst, source = dict.fromkeys(tolerances, 0.0), torch.Generator().manual_seed(0)
    for name, (fast, plain, width, side) in cases.items():
        x, weight = (torch.randn(shape, generator=source) for shape in [(2, width, 8, 8), (width, width, side, side)])
        expected = _derivatives(plain, x.double(), weight.double())
        for dtype, tolerance in tolerances.items():
            error = _error(_derivatives(fast, x.to(device, dtype), weight.to(device, dtype)), expected)
            if not error <= tolerance:
                raise Mismatch(f"the {name} convolution in {dtype} is off by {error:.1e}")
            worst[dtype] = max(worst[dtype], error)
    return ", ".join(f"within {error:.0e} in {str(dtype).removeprefix('torch.')}" for dtype, error in worst.items())


def blurs(device: torch.device) -> str:
    """A form that cannot run here is no fault, as training passes over it."""
    dtype, size = torch.bfloat16 if has_native_bf16(device) else torch.float32, 64 if device.type == "cuda" else 16
    calls = [Call(torch.Size([1, 128, size, size]), dtype, each) for each in (Filter(4, 1, 2), Filter(4, 4, 1, 2))]
    if fault := find_fault("convolution", calls, device):
        raise Mismatch(fault)
    seconds = time_forms(calls, size // 2, device)
    faults = {name: find_fault(name, calls, device) for name in FORMS if name != "triton" or device.type == "cuda"}
    return ", ".join(
        f"{name} {f'unusable ({why})' if why else f'{seconds[name] * 1e3:.2f} ms'}" for name, why in faults.items()
    )


def optimizer(device: torch.device) -> str:
    """The fused step against the plain one, with an infinite gradient in between that must change nothing."""
    first, *gradients = torch.randn(4, LARGE_WEIGHT // 16, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    ours, plain = first.to(device, memory_format=torch.channels_last, copy=True), first.double()
    guarded = GuardedOptimizer({"weight": ours}, optimizer_factory(OptimizerConfig(lr=0.1), "optim", device))
    stock = torch.optim.Adam([plain], lr=0.1, betas=DEFAULT_BETAS, foreach=False)
    for gradient in gradients:
        for attempt in (gradient * torch.inf, gradient):
            ours.grad = torch.empty_like(ours).copy_(attempt)
            guarded.step(ours.grad.isfinite().all())
        plain.grad = gradient.double()
        stock.step()
    if not (error := _error([ours], [plain])) <= 1e-5:
        raise Mismatch(f"fused Adam is off by {error:.1e}")
    return f"within {error:.0e}, and skips an infinite gradient"


def _derivatives(layer: Layer, x: Tensor, weight: Tensor) -> list[Tensor]:
    inputs = [each.detach().requires_grad_() for each in (x, weight)]
    value = layer(*inputs)
    (slope,) = torch.autograd.grad(value.square().sum(), inputs[0], create_graph=True)
    return [value, slope, *torch.autograd.grad(slope.square().sum(), inputs)]


def _error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [
        torch.dist(ours.cpu().double(), right) / right.norm() for ours, right in zip(found, expected, strict=True)
    ]
    return torch.stack(errors).max().item()
