"""Train on several processes, stop, and resume on another number of them or another wrapper.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py --wrapper fsdp2 --until 40
    torchrun --standalone --nproc-per-node 1 examples/distributed.py --wrapper ddp --until 80

It uses the machine's accelerators where it has any, and else the CPU over gloo.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from byte_transformer import ByteTransformer, Text, compose
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from optim_factory import build_optimizer, build_scheduler, explain

GLOBAL_BATCH = 24  # The same batches on any number of ranks that divides it.


def fsdp2(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp2": fsdp2}


def snapshot(model, optimizer, scheduler):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}


def resume(model, optimizer, scheduler, folder):
    # DCP writes .metadata last, so a save that was cut off is passed over.
    if finished := sorted(folder.glob("step-*/.metadata")):
        state = snapshot(model, optimizer, scheduler)
        dcp.load(state, checkpoint_id=finished[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        scheduler.load_state_dict(state["scheduler"])


def train(args, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    if GLOBAL_BATCH % size:
        raise SystemExit(f"Use a number of processes that divides the batch of {GLOBAL_BATCH}.")
    cfg, windows = compose("muon", args.overrides), Text().training
    torch.manual_seed(cfg.seed)
    model = WRAPPERS[args.wrapper](ByteTransformer().to(device))
    optimizer = build_optimizer(model, cfg)  # After the wrapper.
    scheduler = build_scheduler(optimizer, cfg)
    resume(model, optimizer, scheduler, args.out)
    if rank == 0:
        print(explain(model, cfg), f"\nStarting at step {scheduler.last_epoch} on {size} rank(s).")

    for step in range(scheduler.last_epoch + 1, args.until + 1):
        generator = torch.Generator().manual_seed(step)
        batch = windows[torch.randint(len(windows), (GLOBAL_BATCH,), generator=generator)]
        loss = model(batch.chunk(size)[rank].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 20 == 0 or step == args.until:
            state = snapshot(model, optimizer, scheduler)
            dcp.save(state, checkpoint_id=args.out / f"step-{step:06}")
            dist.all_reduce(mean := loss.detach() / size)
            if rank == 0:
                print(f"step {step}: loss {mean:.5f}, gradient norm {optimizer.grad_norm:.5f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help="such as optimizer.learning_rate=0.01")
    parser.add_argument("--wrapper", choices=WRAPPERS, default="fsdp2")
    parser.add_argument("--until", type=int, default=40, help="the step to stop at")
    parser.add_argument("--out", type=Path, default=Path("out/distributed"), help="for checkpoints")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
        torch.accelerator.set_device_index(dist.get_node_local_rank())
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        train(args, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
