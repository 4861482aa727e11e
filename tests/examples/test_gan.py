import pytest
import torch


@pytest.mark.filterwarnings("error")
def test_the_gan_learns_the_ring_and_resumes_exactly(script):
    gan, steps = script("gan"), "steps=300"
    whole = gan.main([steps, "--checkpoint", "whole.pt"])
    gan.main([steps, "--stop", "150"])
    resumed = gan.main([steps, "--resume"])
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    samples = whole(torch.randn(1000, gan.NOISE))
    assert (samples.norm(dim=1) - 2).abs().mean() < 0.5  # An untrained generator has 1.8.
    assert samples.std(dim=0).min() > 1
