"""Train the byte-level model on Python's language reference, or on a text of yours."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from byte_model import ByteModel, default_device, encode, python_reference
from torch import Tensor


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    for name, default in {"steps": 400, "batch": 8, "length": 256, "width": 128, "head-dim": 64, "layers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", default=default_device())


def new_model(args: argparse.Namespace) -> ByteModel:
    torch.manual_seed(0)
    return ByteModel(args.width, args.head_dim, args.layers).to(args.device)


def train(model: ByteModel, args: argparse.Namespace) -> Iterator[Tensor]:
    """Yields each step's loss, in bits a byte."""
    text = encode(args.text.read_text(encoding="utf-8")) if args.text else python_reference()
    if len(text) <= args.length:
        raise SystemExit(f"the text has {len(text)} bytes; it must have more than --length, {args.length}")
    windows = text.to(args.device).unfold(0, args.length + 1, 1)
    starts = torch.randint(len(windows), (args.steps, args.batch), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / args.steps))
    for chosen in starts.to(args.device):
        tokens = windows[chosen]
        loss = -model(tokens[:, :-1]).gather(2, tokens[:, 1:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.detach() / math.log(2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--output", type=Path, default=Path("byte-model.pt"), help="default: byte-model.pt")
    parser.add_argument("--force", action="store_true", help="overwrite the output if it exists")
    args = parser.parse_args(argv)
    if args.output.exists() and not args.force:
        parser.error(f"{args.output} exists; choose another --output, or pass --force to overwrite it")
    if not args.output.parent.is_dir():
        parser.error(f"there is no directory {args.output.parent}")

    model = new_model(args)
    for step, loss in enumerate(train(model, args), 1):
        if step in (1, args.steps) or step % 25 == 0:
            print(f"step {step:4}: {loss:.3f} bits a byte", flush=True)
    torch.save({"sizes": model.sizes, "weights": model.state_dict()}, args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
