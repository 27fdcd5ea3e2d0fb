"""One forward call, as every path receives it: checked, with its outputs allocated."""

from dataclasses import dataclass

from torch import Tensor

TILE = 64  # tokens; part of the arithmetic, and so of the bits
EPSILON = 1e-6  # added to a query's or key's sum of squares
GATE_FLOOR = -128.0  # decays to zero in fp32, yet keeps a tile's sums of gates finite


@dataclass(slots=True)
class GateForm:
    """How the tensors g and beta become the log decay and the write strength. By default they are those already.

    With `A_log` [HV] and x = g + dt_bias, the log decay is -exp(A_log) softplus(x), or with `lower_bound` it is
    lower_bound sigmoid(exp(A_log) x). With `linear` it is log(g). With `beta_scale` the strength is
    beta_scale sigmoid(beta). `dt_bias` has the shape of one token's g: [HV] or [HV, K].
    """

    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None
    beta_scale: float | None = None
    linear: bool = False


@dataclass(slots=True)
class Call:
    """Every tensor may have any strides and alignment. A path writes all of `out`.

    Sequences are the B rows of the batch, or with `cu_seqlens` the N stretches of its one row. Rows of `out` outside
    every sequence are zero.

    States are [slots, HV, K, V] views, of any float dtype; a V-first state is a transposed view. Sequence n reads
    `initial[initial_slots[n]]` and writes `final[final_slots[n]]`, which may be the same memory; without slots, row n.
    A negative initial slot means no request: the sequence's rows are zero and no state is read or written. A negative
    final slot skips that write.

    The state before tile t of sequence n, for t up to length // 64, goes to row
    `checkpoint_rows[first // 64 + n + t]` of `checkpoints`, unless that is out of range. `first` counts the tokens
    before the sequence, in the flattened batch, so the table has B * T // 64 + N entries.

    Faults in values reach only the GPU paths. A sequence with a slot past its pool's end gets NaN rows and writes no
    state. The first sequence whose offsets are negative, fall or pass T ends the batch: all rows after the last good
    sequence are NaN, and so are the other sequences' rows of a `final` without slots. A pool stays as it was.

    On the portable path states may be [slots, H, HV / H, K, V]. On both GPU paths, with `spans`, a contiguous [N, 2],
    sequence n is only its rows from `spans[n, 0]` to before `spans[n, 1]`. Its others are left alone.
    On the Hopper path so are rows outside every sequence, and a span may lie anywhere in the batch if it is no longer
    than its sequence.
    """

    q: Tensor  # [B, T, H, K]
    k: Tensor
    v: Tensor  # [B, T, HV, V]; q, k, v and out share a dtype
    g: Tensor  # [B, T, HV], or [B, T, HV, K] for a decay in each key channel (KDA)
    beta: Tensor
    out: Tensor
    scale: float
    normalize: bool
    gates: GateForm
    cu_seqlens: Tensor | None = None
    initial: Tensor | None = None
    final: Tensor | None = None
    initial_slots: Tensor | None = None
    final_slots: Tensor | None = None
    checkpoints: Tensor | None = None
    checkpoint_rows: Tensor | None = None
    spans: Tensor | None = None
    largest_cluster: int | None = None  # in blocks, for Hopper's forward: a hint, without effect on the results

    @property
    def per_channel(self) -> bool:
        return self.g.ndim == 4

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
