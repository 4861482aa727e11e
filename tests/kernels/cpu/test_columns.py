import pytest
import torch

from optim_kernels.cpu import columns, instruction_sets
from optim_kernels.cpu.columns import FORMATS, UNUSABLE

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels are not built")


@pytest.fixture(params=["dlpack", "python"], autouse=True)
def reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(columns, "_native_reader", lambda: None)
    elif not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch has no exchange table")
    else:
        assert columns._native_reader()


def test_row_major_tensors_are_read_as_torch_describes_them():
    x = torch.ones(4, 6)
    tensors = [x.to(dtype) for dtype in FORMATS]
    tensors += [x[1:], x[2, 3], x[:1].T, x[None, :, None], torch.nn.Parameter(x)]
    expected = [(t.data_ptr(), t.numel(), FORMATS[t.dtype]) for t in tensors]
    assert list(zip(*columns.read(tensors), strict=True)) == expected


def without_storage(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    "spoil",
    [
        torch.t,
        lambda x: x[:, :3],
        lambda x: x[0].expand(4, 6),
        lambda x: x[:0],
        torch.Tensor.double,
        torch.Tensor.int,
        torch.Tensor.cfloat,
        torch.Tensor.to_sparse,
        lambda x: x.to("meta"),
        lambda x: x.as_subclass(type("Wrapped", (torch.Tensor,), {})),
        torch._neg_view,
        without_storage,
    ],
)
def test_any_other_tensor_is_unusable_and_spoils_no_neighbour(spoil):
    column = columns.read([torch.ones(2), spoil(torch.ones(4, 6)), torch.ones(3)])
    assert list(column.formats) == [columns.FLOAT32, UNUSABLE, columns.FLOAT32]


def test_a_copy_on_write_tensor_gets_memory_of_its_own():
    original = torch.ones(5)
    clone = torch._lazy_clone(original)
    assert columns.read([clone]).addresses[0] == clone.data_ptr() != original.data_ptr()
