"""The public convolution."""

from torch import Tensor

from isodelta._conv import ops
from isodelta._core import checks, library, plans
from isodelta._core.checks import FLOATS

MIN_WIDTH, MAX_WIDTH = 2, 8


@plans.planned
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """A depthwise causal convolution, in fp32 and rounded once:

        y[t] = activation(bias + weight[:, 0] x[t - W + 1] + ... + weight[:, W - 1] x[t])

    Args:
        x: [B, T, D] in bf16, fp16 or fp32.
        weight: [D, W] in any of those dtypes, with W from 2 to 8.
        bias: [D].
        activation: None or "silu" (also "swish").
        cu_seqlens: [N + 1] int32 or int64 offsets of N sequences that lie end to end in a batch of one. Rows
            outside them come back zero.
        initial_state: [N, D, W - 1], the inputs before each sequence, oldest first; zero by default. They are
            rounded to x's dtype. N is B without `cu_seqlens`.
        output_final_state: also return each sequence's last W - 1 inputs, in that form and x's dtype.

    Returns:
        y, with x's shape and dtype, and the final state or None.
    """
    sequences = check_inputs(x, weight, bias, cu_seqlens)
    checks.flag("output_final_state", output_final_state)
    if initial_state is not None:
        checks.tensor("initial_state", initial_state, FLOATS, x.device)
        checks.shape("initial_state", initial_state, "N, D, W - 1", (sequences, x.shape[2], weight.shape[1] - 1))
    forward = ops.forward_op if library.needs_dispatch(x, weight, bias, cu_seqlens, initial_state) else ops.forward
    y, state = forward(x, weight, bias, cu_seqlens, initial_state, is_silu(activation), output_final_state)
    return y, state if output_final_state else None


def check_inputs(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None) -> int:
    """Returns the number of sequences."""
    checks.tensor("x", x, FLOATS)
    checks.rank("x", x, "B, T, D")
    device, (batch, _, channels) = x.device, x.shape
    checks.tensor("weight", weight, FLOATS, device)
    if weight.ndim != 2 or weight.shape[0] != channels or not MIN_WIDTH <= weight.shape[1] <= MAX_WIDTH:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; it must be [D, W], with D = {channels} and W from {MIN_WIDTH} to "
            f"{MAX_WIDTH}"
        )
    if bias is not None:
        checks.tensor("bias", bias, FLOATS, device)
        checks.shape("bias", bias, "D", (channels,))
    return checks.packing(cu_seqlens, batch, device)


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}; it must be None, 'silu' or 'swish'")
    return activation is not None
