"""`averaged_weights` and `ema_weights()` off the CPU, with the state there or on the host."""

import pytest

from optim_factory import averaged_weights
from tests.kernels.backends.test_offload import CPU, start, step, streaming
from tests.kernels.devices.targets import on
from tests.optimizer.support import assert_same_bits, net


def on_the_host(named):
    return {name: tensor.detach().cpu().clone() for name, tensor in dict(named).items()}


@on("stand_in", "hardware")
@pytest.mark.parametrize("offloads", [False, True])
def test_the_tensors_that_were_read_before_training_are_the_average(device, offloads):
    keys = {"net": net, "weight_average": {"decay": 0.5}, "offload_state": offloads}
    with streaming(device):
        model, optimizer = start(device, "adamw", **keys)
        held = averaged_weights(optimizer)
        assert {tensor.device for tensor in held.values()} == {CPU if offloads else device}
        assert_same_bits(on_the_host(held), on_the_host(model.named_parameters()))
        step(model, optimizer, 0)
        live = on_the_host(model.named_parameters())
        with optimizer.ema_weights():
            assert_same_bits(on_the_host(model.named_parameters()), on_the_host(held))
        assert_same_bits(on_the_host(model.named_parameters()), live)
        assert not live["up.weight"].equal(held["up.weight"].cpu())
