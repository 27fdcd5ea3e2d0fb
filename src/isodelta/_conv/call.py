"""One call of the convolution, as both paths receive it: checked, and with any strides."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Call:
    x: Tensor  # [B, T, D]
    weight: Tensor  # [D, W]
    bias: Tensor | None
    silu: bool
    cu_seqlens: Tensor | None

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


@dataclass(slots=True)
class Pool:
    """States that are updated in place. An empty sequence leaves its slot alone.

    Sequence n uses `states[slots[n]]`, or without slots row n. A negative slot or `null_slot` means no request: its
    rows are zero. The history is the slot's first W - 1 columns, or zero where `has_state[n]` is false.

    With `accepted`, the last call's tokens were one sure token and its drafts, of which `accepted[n]` stand. The
    history then starts at column `accepted[n] - 1`, and the slot keeps all of it but the oldest row, then every token.

    `windows[window_slots[n], t]` receives the state after token t, unless that slot is negative.

    In a dense batch, `children` and `siblings` make each sequence a tree with root 0. They hold each token's first
    child and next sibling, which are later tokens, or -1. A token that none names hangs from the root. Each token is
    convolved with its ancestors, and `parents` receives its parent, or 0 for the root. The slot gets the last tokens
    as they lie.

    On a GPU, a sequence whose slot or count does not fit gets NaN rows, and nothing is written for it.
    """

    states: Tensor  # [slots, D, at least W - 1]
    slots: Tensor | None = None
    null_slot: int = -1
    has_state: Tensor | None = None
    accepted: Tensor | None = None
    windows: Tensor | None = None  # [rows, at least T, D, W - 1]
    window_slots: Tensor | None = None
    children: Tensor | None = None  # [N, T], like the next two
    siblings: Tensor | None = None
    parents: Tensor | None = None
