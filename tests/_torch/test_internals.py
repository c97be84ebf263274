"""A new torch release should break these first."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from shapelog._torch import internals as private

aten = torch.ops.aten


def test_schemas():
    alpha = private.Parameter("alpha", "number", False, 1, True, False)
    assert private.parameters(aten.add_.Tensor)[2] == alpha
    assert private.parameters(aten.add_.Tensor)[0].written
    assert private.returned_arguments(aten.max.dim_max) == ("max", "max_values")
    arguments = {"self": 1, "other": 2, "alpha": 1}
    assert private.split_arguments(aten.add.Tensor, arguments) == ([1, 2], {"alpha": 1})
    assert list(private.without_defaults(aten.add.Tensor, arguments, lambda p: p.default)) == [
        "self",
        "other",
    ]


def test_kernels():
    assert private.is_composite(aten.linear.default, "CPU") and not private.is_composite(
        aten.mm.default, "CPU"
    )
    assert private.composite_kernel(aten.linear.default, ()) == "CompositeImplicitAutograd"
    assert (
        private.run_kernel(aten.square.default, "CompositeImplicitAutograd", torch.tensor(3)) == 9
    )
    assert not private.is_dispatched(aten.add.int) and "aten.mm.default" in private.registered_ops()


def test_plain_ops():
    ops = aten.neg.default, aten.linear.default, aten.ones.default, torch.ops.higher_order.cond
    assert list(map(private.is_plain_tensor_op, ops)) == [True, False, False, False]
    assert private.direct_call(aten.neg.default)(torch.tensor(1)) == -1


def test_backward_is_known():
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private.graph_task_id() >= 0))
    x.backward()
    assert (seen, private.graph_task_id()) == ([True], -1)


def test_modes():
    with private.fake_mode():
        assert private.in_fake_mode()
        with private.without_modes():
            assert type(torch.ones(1)) is torch.Tensor
    assert private.handles_dispatch(TwoTensor) and not private.handles_dispatch(torch.nn.Parameter)


@pytest.mark.filterwarnings("ignore")
def test_tensor_internals():
    sparse = private.map_parts(torch.clone, torch.eye(3).to_sparse())
    assert private.stored_entries(sparse) == 3 and torch.equal(sparse.to_dense(), torch.eye(3))
    nested = private.map_parts(
        torch.neg, torch.nested.nested_tensor([torch.ones(2), torch.ones(1)])
    )
    assert private.nested_shapes(nested) == [[2], [1]] and nested[1].item() == -1
    image = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last)
    wrapped = []
    torch.vmap(lambda row: wrapped.append(private.has_storage(row)) or row)(image)
    assert wrapped == [False] and private.has_storage(image)


def test_compilation_metrics():
    private.keep_compilation_metrics()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert len(private.compilation_metrics()) == 1
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
