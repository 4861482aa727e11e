"""Train with Muon under DeepSpeed ZeRO-3, stop, and resume. It needs `pip install deepspeed`.

torchrun --standalone --nproc-per-node 2 examples/zero3.py --until 40
torchrun --standalone --nproc-per-node 2 examples/zero3.py --until 80
"""

import argparse
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from byte_transformer import ByteTransformer, Text, compose

from optim_factory.integrations.deepspeed import initialize

GLOBAL_BATCH = 24
ZERO = {  # No optimizer, scheduler or gradient_clipping: those come from our config.
    "train_batch_size": GLOBAL_BATCH,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1_000_000,
        "stage3_param_persistence_threshold": 1_000,
    },
}


def train(args):
    cfg, windows = compose("muon", args.overrides), Text().training
    torch.manual_seed(cfg.seed)
    engine, *_ = initialize(ByteTransformer(), cfg, config=ZERO)
    if (args.out / "latest").exists():
        engine.load_checkpoint(args.out)
    rank, size = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        print(f"Starting at step {engine.global_steps} on {size} rank(s).")

    for step in range(engine.global_steps + 1, args.until + 1):
        generator = torch.Generator().manual_seed(step)
        batch = windows[torch.randint(len(windows), (GLOBAL_BATCH,), generator=generator)]
        loss = engine(batch.chunk(size)[rank].to(engine.device))
        engine.backward(loss)
        engine.step()  # Clips, updates and moves the schedule on.
        if step % 20 == 0 or step == args.until:
            engine.save_checkpoint(args.out)
            dist.all_reduce(mean := loss.detach() / size)
            norm = engine.get_global_grad_norm()
            if rank == 0:
                print(f"step {step}: loss {mean:.5f}, gradient norm {norm:.5f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help="such as optimizer.learning_rate=0.01")
    parser.add_argument("--until", type=int, default=40, help="the step to stop at")
    parser.add_argument("--out", type=Path, default=Path("out/zero3"), help="for checkpoints")
    # On a CPU, DeepSpeed would otherwise compile a transport of its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    train(parser.parse_args())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
