"""Train the byte-level model on long packed batches, whose tokens are sharded over processes.

    torchrun --nproc-per-node 2 examples/train_sharded.py --by time

It uses NCCL if each process has a GPU, and otherwise gloo. The losses do not depend on the number of processes, beyond
rounding.
"""

import argparse
import math
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from byte_model import ByteModel, default_device, python_reference
from torch.nn.parallel import DistributedDataParallel

from isodelta.distributed import Context


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--by", choices=["time", "heads"], default="time")
    for name, default in {"steps": 100, "tokens": 4096, "sequences": 3, "width": 128, "head-dim": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    return parser.parse_args(argv)


def train(group: dist.ProcessGroup | None, args: argparse.Namespace) -> Iterator[float]:
    """Yields each step's loss, in bits a byte."""
    torch.manual_seed(0)  # all ranks draw the same batches
    model = DistributedDataParallel(ByteModel(args.width, args.head_dim, 2).to(args.device), process_group=group)
    optimizer, text = torch.optim.AdamW(model.parameters(), lr=3e-3), python_reference()
    for _ in range(args.steps):
        offsets = [0, *sorted(torch.randint(args.tokens, (args.sequences - 1,)).tolist()), args.tokens]
        lengths = torch.tensor(offsets).diff()
        places = torch.arange(args.tokens) + torch.randint(len(text), (args.sequences,)).repeat_interleave(lengths)

        context = Context(offsets, group, by=args.by)
        inputs, targets = (text[(context.shard(places[None]) + i) % len(text)].to(args.device) for i in (0, 1))
        share = -model(inputs, context=context).gather(2, targets[..., None]).sum() / args.tokens
        optimizer.zero_grad()
        (share * context.ranks).backward()  # the shares' gradients must be summed, and DDP takes their mean
        optimizer.step()

        dist.all_reduce(loss := share.detach(), group=group)
        yield loss.item() / math.log(2)


def main() -> None:
    args = parse()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this with torchrun, as in: torchrun --nproc-per-node 2 examples/train_sharded.py")
    gpus = torch.cuda.device_count() if args.device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    for step, loss in enumerate(train(None, args), 1):
        if dist.get_rank() == 0 and (step in (1, args.steps) or step % 10 == 0):
            print(f"step {step:4}: {loss:.3f} bits a byte", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
