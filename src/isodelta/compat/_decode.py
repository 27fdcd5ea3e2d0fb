"""What the engines' decode functions share: raw gate logits, and states of [slots, HV, V, K]."""

from torch import Tensor

from isodelta._core import checks
from isodelta._core.checks import FLOATS
from isodelta._delta.call import GateForm
from isodelta._delta.pool import Batch

SOFTPLUS_THRESHOLD = 20.0  # from here on, softplus(x) is x in fp32


def gated(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gates: GateForm,
    scale: float | None,
    normalize: bool,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
) -> Batch:
    """a and b may have their batch and token axes, or their head and channel axes, folded into one."""
    checks.tensor("A_log", gates.A_log, FLOATS)
    checks.flag("is_kda", is_kda)
    for name, x, axes in (("k", k, "B, T, H, K"), ("v", v, "B, T, HV, V")):
        checks.tensor(name, x, FLOATS)
        checks.rank(name, x, axes)
    shape = v.shape[:3]
    b = _unfold("b", b, v, shape)
    if is_kda:
        a = _unfold("a", a, v, (*shape, k.shape[3]))
        if gates.A_log is not None:
            gates.A_log = gates.A_log.flatten()
    else:
        a = _unfold("a", a, v, shape)
    return Batch(q, k, v, a, b, gates, scale, normalize, cu_seqlens, per_channel=is_kda)


def _unfold(name: str, x: Tensor, v: Tensor, shape: tuple[int, ...]) -> Tensor:
    checks.tensor(name, x, FLOATS, v.device)
    if x.shape == shape:
        return x
    if x.shape not in _foldings(shape):
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be {list(shape)}, or that with axes folded")
    return x.view(*shape)  # splitting axes never needs a copy


def _foldings(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    first, second, *rest = shape
    if len(rest) < 2:
        return [(first * second, *rest)]
    return [(first * second, *rest), (first, second, rest[0] * rest[1]), (first * second, rest[0] * rest[1])]


def check_softplus(beta_name: str, beta: float, threshold_name: str, threshold: float) -> None:
    if checks.number(beta_name, beta) != 1:
        raise ValueError(f"{beta_name} is {beta}; it must be 1, since isodelta has only the plain softplus")
    if checks.number(threshold_name, threshold) < SOFTPLUS_THRESHOLD:
        raise ValueError(
            f"{threshold_name} is {threshold}; it must be at least {SOFTPLUS_THRESHOLD:g}, since isodelta's softplus "
            "is never cut short"
        )


def packed(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    gates: GateForm,
    scale: float,
    pool: Tensor,
    out: Tensor,
    slots: Tensor,
    normalize: bool,
    first_slot: int = 0,
) -> tuple[Tensor, Tensor]:
    """One token for each row of `mixed_qkv`, which holds q, k and v side by side."""
    checks.tensor("mixed_qkv", mixed_qkv, FLOATS)
    checks.rank("mixed_qkv", mixed_qkv, "B, 2 H K + HV V")
    checks.tensor("initial_state", pool, FLOATS, mixed_qkv.device)
    checks.rank("initial_state", pool, "slots, HV, V, K")
    (rows, width), (_, v_heads, value_dim, key_dim) = mixed_qkv.shape, pool.shape
    keys = (width - v_heads * value_dim) // 2
    if min(keys, key_dim) <= 0 or keys % key_dim or 2 * keys + v_heads * value_dim != width:
        raise ValueError(
            f"mixed_qkv has rows of {width}; for these states they must be 2 * H * {key_dim} + {v_heads * value_dim}"
        )
    q, k, v = mixed_qkv.split_with_sizes((keys, keys, v_heads * value_dim), 1)
    q, k = q.view(rows, 1, keys // key_dim, key_dim), k.view(rows, 1, keys // key_dim, key_dim)
    batch = gated(q, k, v.view(rows, 1, v_heads, value_dim), a, b, gates, scale, normalize)
    checks.writable("initial_state", pool)
    batch.check_indices("ssm_state_indices", slots)
    out = batch.output("out", out, FLOATS)
    batch.recur(out, pool, pool, slots, slots, first_slot=first_slot)
    return out, pool


def source(
    batch: Batch, pool: Tensor | None, slots: Tensor | None, written: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The pool of SGLang and TensorRT-LLM. Without it every sequence starts from zero, and slots mean nothing."""
    if pool is None:
        return None, None
    batch.check_states("initial_state_source", pool, batch.sequences if slots is None else None, written=written)
    return pool, None if slots is None else leading(batch, "initial_state_indices", slots)


def leading(batch: Batch, name: str, indices: Tensor) -> Tensor:
    """One index for each sequence. Engines pass tables that are sized for their largest batch."""
    checks.tensor(name, indices, checks.INDICES, batch.v.device)
    if indices.ndim == 1 and indices.shape[0] > batch.sequences:
        indices = indices[: batch.sequences]
    batch.check_indices(name, indices)
    return indices


def check_drafts(batch: Batch, buffer: Tensor | None, rows: Tensor | None, name: str, parents: Tensor | None) -> None:
    """The buffer of per-token states, and the parents that make a tree of the drafts."""
    if buffer is not None:
        batch.check_snapshots("intermediate_states_buffer", buffer, batch.sequences if rows is None else None)
    if parents is not None:
        if buffer is None:
            raise ValueError(f"{name} needs intermediate_states_buffer, which holds the parents' states")
        batch.check_token_indices(name, parents)
