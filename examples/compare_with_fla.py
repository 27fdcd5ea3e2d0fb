"""Train the byte-level model on isodelta and on FLA, from the same weights and batches, and plot both losses.

Needs a GPU, matplotlib and fla-core.
"""

import argparse
import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.kda import chunk_kda
from matplotlib.figure import Figure
from torch import Tensor
from train import add_options, new_model, train

import isodelta


def fla_forward(layer: isodelta.nn.GatedDeltaNet, per_channel: bool, x: Tensor) -> Tensor:
    """The layer on FLA's kernels and torch's products."""
    form = layer.form
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b
    qkv, z, a, b = (F.linear(x, projection.weight) for projection in projections)
    qkv, _ = causal_conv1d(qkv, layer.conv1d.weight[:, 0], activation="silu")
    q, k, v = (part.unflatten(-1, (form.heads, -1)) for part in qkv.split(form.channels, -1))
    g = -layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)
    rule, g = (chunk_kda, g[..., None].expand(k.shape)) if per_channel else (chunk_gated_delta_rule, g)
    o, _ = rule(q, k, v, g, b.float().sigmoid(), use_qk_l2norm_in_kernel=True)
    o = rms_norm_gated(o, z.view(o.shape), layer.norm.weight, None, eps=form.eps)
    return F.linear(o.flatten(2), layer.out_proj.weight)


def plot(losses: dict[str, Tensor], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for (name, loss), width in zip(losses.items(), (2.5, 0.8), strict=True):
        curves.plot(loss, label=name, linewidth=width)
        print(f"{name}: {loss[-50:].mean():.4f} bits a byte over the last {len(loss[-50:])} steps")
    curves.set(ylabel="training loss, bits a byte", title=title)
    curves.legend()
    gap.plot(losses["isodelta"] - losses["FLA"], color="black", linewidth=0.8)
    gap.set(xlabel="step", ylabel="difference")
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument(
        "--per-channel",
        action="store_true",
        help="give FLA's KDA kernels one decay for all channels, which is the same rule. On Hopper with Triton 3.4 to "
        "3.7.0, FLA refuses the backward of its GDN kernels",
    )
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), help="default: loss.png")
    parser.add_argument("--force", action="store_true", help="overwrite the plot if it exists")
    args = parser.parse_args(argv)
    if args.plot.exists() and not args.force:
        parser.error(f"{args.plot} exists; choose another --plot, or pass --force to overwrite it")

    models = {"FLA": new_model(args), "isodelta": new_model(args)}
    for block in models["FLA"].blocks:
        block.mixer.forward = functools.partial(fla_forward, block.mixer, args.per_channel)
    losses = {name: torch.stack(list(train(model, args))).cpu() for name, model in models.items()}
    plot(losses, torch.cuda.get_device_name(args.device), args.plot)


if __name__ == "__main__":
    main()
