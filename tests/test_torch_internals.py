"""The private names of torch that we use still do what we take them for, and are all in one file."""

import re
from pathlib import Path

import pytest
import torch
from launching import Job
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx

from gan_ddp.backend import torch_internals as internals
from gan_ddp.distributed.world import join_world


def test_no_other_file_uses_one():
    for path in Path(internals.__file__).parent.rglob("*.py"):
        if path.name != "torch_internals.py":
            # In quotes, it is a name that a pickle may hold.
            assert not re.search(
                r"(?<!\")\btorch[\w.]*\._[a-zA-Z]|from torch\S* import _|unittest", path.read_text()
            ), path


def test_weight_norm():
    found = internals.with_norms(torch.tensor([[3.0, 4], [0, 2]]), torch.tensor([[10.0], [1]]))
    assert found.tolist() == [[6, 8], [0, 1]]


def test_operations_on_lists():
    tensors, ones = [torch.tensor([3.0, 4]), torch.tensor(2.0)], [torch.ones(2), torch.ones(())]
    assert [norm.item() for norm in internals.norm_of_each(tensors)] == [5, 2]
    internals.add_each_(tensors, ones)
    internals.divide_each_(tensors, torch.tensor(2.0))
    internals.lerp_each_(tensors, ones, 0.25)
    assert [each.tolist() for each in tensors] == [[1.75, 2.125], 1.375]
    internals.copy_each_(ones, tensors)
    internals.zero_each_(tensors)
    assert [each.tolist() for each in tensors + ones] == [[0, 0], 0, [1.75, 2.125], 1.375]


def test_every_batch_norm_has_one_base():
    assert all(issubclass(kind, internals.BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm2d, internals.BatchNorm)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_bf16_support_is_the_processors():
    assert internals.cpu_has_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_a_copy_on_write_shares_memory_only_until_either_changes():
    copy = internals.copy_on_write(original := torch.ones(4))
    assert torch._C._data_address(copy) == torch._C._data_address(original)
    copy.add_(1)
    assert (original.sum(), copy.sum()) == (4, 8)


def test_a_backward_pass_tells_which_nodes_it_reaches():
    first, second = (torch.ones((), requires_grad=True) * 2 for _ in range(2))
    product, seen = first * second, []
    product.register_hook(lambda _: seen.extend(internals.backward_reaches(each.grad_fn) for each in (first, second)))
    torch.autograd.grad(product, first)
    assert seen == [True, False]


def test_views_and_changes_in_place_show():
    tensor = torch.zeros(2)
    before = internals.times_changed(tensor)
    tensor[:1].add_(1)
    assert internals.times_changed(tensor) > before
    assert [internals.is_view(each) for each in (tensor, tensor[:1], tensor[:1].clone())] == [False, True, False]


def reduce_what_was_kept_back():
    with join_world("cpu"):
        net = fully_shard(nn.Linear(2, 1), mesh=init_device_mesh("cpu", (1,)))
        net.set_requires_gradient_sync(False)
        net(torch.ones(3, 2)).sum().backward()
        assert net.weight.grad is None
        net.set_requires_gradient_sync(True)
        internals.finish_sharded_backward(net)
        assert net.weight.grad.full_tensor().tolist() == [[3, 3]]


def test_a_sharded_backward_can_be_finished_later():
    Job(reduce_what_was_kept_back).expect(0)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build for CUDA")
def test_the_allocator_has_the_calls_that_undo_a_capture():
    """tests/training/test_capture.py shows on a GPU what they do."""
    for function in (torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool):
        assert re.search(r"\(arg0: [^,]+, arg1: [tT]uple\[[^,]+, [^,]+\]\) -> None", function.__doc__)


def test_tracing_shares_one_fake_mode_and_still_computes():
    x = torch.zeros(2)
    with internals.one_fake_mode():
        graph = make_fx(lambda x: x.add_(1).sin())(x).graph
    assert len({node.meta["val"].fake_mode for node in graph.nodes if node.op == "call_function"}) == 1
    assert x.tolist() == [1, 1]
