import pytest
import torch
from torch._subclasses import FakeTensorMode

from optim_kernels.backends import metadata
from optim_kernels.backends.cpu.library import instruction_sets
from optim_kernels.ops.columns import ABSENT, FLOAT32, FORMATS, UNUSABLE

CPU = torch.device("cpu")


@pytest.fixture(params=["native", "python"], autouse=True)
def reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(metadata, "native_reader", lambda: None)
    elif not instruction_sets():
        pytest.skip("the native kernels are not built")
    else:
        assert metadata.native_reader(), "torch has moved something that the reader needs"


def test_row_major_tensors_are_read_as_torch_describes_them():
    x = torch.ones(4, 6)
    tensors = [x.to(dtype) for dtype in FORMATS]
    tensors += [x[1:], x[2, 3], x[:1].T, x[None, :, None], torch.nn.Parameter(x)]
    tensors += [x.view(1, 2, 1, 2, 1, 3, 2)] * 20
    expected = [(t.data_ptr(), t.numel(), FORMATS[t.dtype]) for t in tensors]
    column = metadata.read(tensors, CPU)
    assert list(zip(*column[:3], strict=True)) == expected
    assert column.found == set(FORMATS.values())


def test_shapes_of_one_size_are_told_apart():
    shapes = [(24,), (4, 6), (6, 4), (1, 24), (24, 1), (2, 3, 4), (2, 4, 3), (1, 1, 24), (), (1,)]
    wide, narrow = (
        metadata.read([torch.ones(shape, dtype=dtype) for shape in shapes], CPU)
        for dtype in (torch.float32, torch.int8)
    )
    assert len(set(wide.shapes)) == len(shapes)
    assert wide.shapes == narrow.shapes


def test_none_is_absent():
    column = metadata.read([None, torch.ones(1)] * 20, CPU)
    assert list(column.formats) == [ABSENT, FLOAT32] * 20
    assert column.outside({FLOAT32}) == list(range(0, 40, 2))


def test_a_tensor_is_read_anew_after_it_is_swapped_in_place():
    a, b = torch.ones(3), torch.ones(2, 2, dtype=torch.bfloat16)
    before = metadata.read([b], CPU)
    torch.utils.swap_tensors(a, b)
    assert metadata.read([a], CPU) == before


def test_under_a_fake_mode_no_address_is_given_out():
    x = torch.ones(3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert metadata.read([x], CPU).found == {UNUSABLE}
    assert metadata.read([x], CPU).found == {FLOAT32}


def test_the_portable_kernels_need_no_native_reader(monkeypatch):
    monkeypatch.setenv("OPTIM_KERNEL", "portable")
    monkeypatch.setattr(metadata, "native_reader", None)
    assert metadata.read([torch.ones(3)], CPU).found == {FLOAT32}


def shrunk(x):
    x.untyped_storage().resize_(x.nbytes - 4)
    return x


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
        shrunk,
        lambda x: without_storage(x[1:]),
        lambda x: torch._efficientzerotensor(x.shape),
    ],
)
def test_any_other_tensor_is_unusable_and_spoils_no_neighbour(spoil):
    column = metadata.read([torch.ones(2), spoil(torch.ones(4, 6)), torch.ones(3)] * 9, CPU)
    assert list(column.formats) == [FLOAT32, UNUSABLE, FLOAT32] * 9


def test_a_copy_on_write_tensor_gets_memory_of_its_own():
    original = torch.ones(5)
    clone = torch._lazy_clone(original)
    assert metadata.read([clone], CPU).addresses[0] == clone.data_ptr() != original.data_ptr()
