import torch
from hypothesis import given
from hypothesis import strategies as st

from optim_factory.distributed.views import Copies


def parts(bucket, batch, cuts, dim):
    """Each peer's part of each matrix, packed peer by peer."""
    views = [part for cut in batch.split(cuts, dim) for part in cut]
    flats = bucket.split([view.numel() for view in views])
    return [(flat.view(view.shape), view) for flat, view in zip(flats, views, strict=True)]


def planned(shape, cuts, dim):
    batch = torch.empty(shape, device="meta")
    return Copies.of(parts(batch.new_empty(batch.numel()), batch, cuts, dim))


@given(st.integers(1, 4), st.lists(st.integers(1, 3), min_size=1, max_size=5), st.integers(1, 2))
def test_joined_copies_move_what_single_ones_would(count, cuts, dim):
    shape = count, sum(cuts), sum(cuts)
    batch = torch.randperm(1 + count * sum(cuts) ** 2)[1:].view(shape)  # Starts within its storage.
    expected, bucket = torch.zeros(2, batch.numel(), dtype=batch.dtype)
    for target, source in parts(expected, batch, cuts, dim):
        target.copy_(source)
    copies = planned(shape, cuts, dim)
    copies.pack(bucket, batch)
    copies.unpack(bucket, back := torch.zeros_like(batch))
    assert torch.equal(bucket, expected)
    assert torch.equal(back, batch)


def test_there_is_one_copy_for_each_matrix_or_each_peer_whichever_are_fewer():
    assert len(planned((3, 128, 5), [2] * 64, 1).bucket.shapes) == 3
    assert len(planned((500, 4, 5), [2, 2], 1).bucket.shapes) == 2
