"""Trains a small GAN on a ring of points, with both optimizers configured in one file.

python examples/gan.py --stop 400    # Stops early, as an interrupted job would.
python examples/gan.py --resume      # Ends with the same bits as one unbroken run.
"""

import argparse
from pathlib import Path

import torch
from omegaconf import OmegaConf
from torch import nn
from torch.nn import functional as F

from optim_factory import build_optimizer, build_scheduler, load_config

NOISE = 4


def mlp(inputs, width, outputs):
    hidden = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def ring(count):
    """Points at a distance of about 2 from the origin."""
    return 2 * F.normalize(torch.randn(count, 2)) + 0.05 * torch.randn(count, 2)


class Player:
    """A network with the optimizer and the schedule of its section of the config."""

    def __init__(self, network, config, section):
        cfg = load_config(config, section=section)
        self.network, self.optimizer = network, build_optimizer(network, cfg)
        self.scheduler = build_scheduler(self.optimizer, cfg)

    def update(self, loss):
        loss.backward(inputs=list(self.network.parameters()))  # The other network gets no gradient.
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])


def train(config, checkpoint, resume=False, stop=None):
    torch.manual_seed(0)
    generator = Player(mlp(NOISE, config.generator.width, 2), config, "generator")
    discriminator = Player(mlp(2, config.discriminator.width, 1), config, "discriminator")
    players = {"generator": generator, "discriminator": discriminator}
    if resume:
        saved = torch.load(checkpoint)
        torch.set_rng_state(saved["rng"])
        for name, player in players.items():
            player.load_state_dict(saved[name])

    score = discriminator.network
    for step in range(generator.scheduler.last_epoch, min(stop or config.steps, config.steps)):
        real = ring(config.batch_size)
        fake = generator.network(torch.randn(config.batch_size, NOISE))
        discriminator.update((F.softplus(-score(real)) + F.softplus(score(fake.detach()))).mean())
        generator.update(F.softplus(-score(fake)).mean())
        if (step + 1) % 200 == 0:
            error = (fake.detach().norm(dim=1) - 2).abs().mean()
            print(f"step {step + 1}: the samples lie {error:.3f} from the ring")

    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    states = {name: player.state_dict() for name, player in players.items()}
    torch.save(states | {"rng": torch.get_rng_state()}, checkpoint)
    return generator.network


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", help="such as generator.optimizer.eps=1e-6")
    parser.add_argument("--checkpoint", type=Path, default=Path("out", "gan.pt"))
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--stop", type=int, help="save and stop after this many steps")
    args = parser.parse_intermixed_args(argv)
    config = OmegaConf.load(Path(__file__).with_suffix(".yaml"))
    config.merge_with_dotlist(args.overrides)
    return train(config, args.checkpoint, args.resume, args.stop)


if __name__ == "__main__":
    main()
