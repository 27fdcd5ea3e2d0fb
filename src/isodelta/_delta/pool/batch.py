"""The checks of a call's arguments, and the two operators that run it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isodelta._core import checks, inplace, library, plans
from isodelta._core.checks import FLOATS, INDICES
from isodelta._delta import validate
from isodelta._delta.call import Call, GateForm
from isodelta._delta.pool import checkpoints, recurrent, staging
from isodelta._delta.pool.checkpoints import Checkpoints


class Batch:
    """One call's tokens and options, checked. The methods that take a name check an argument under that name."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        gates: GateForm,
        scale: float | None,
        normalize: bool,
        cu_seqlens: Tensor | None,
        *,
        v_first: bool = True,
        per_channel: bool = False,
    ) -> None:
        """With `per_channel`, g is [B, T, HV, K]: KDA."""
        self.sequences = validate.tokens(q, k, v, g, beta, cu_seqlens, per_channel)
        gates = validate.gates(gates, v, q.shape[3] if per_channel else None)
        checks.flag("the option to normalise q and k", normalize)
        checks.flag("state_v_first", v_first)
        self.q, self.k, self.v, self.g, self.beta, self.cu_seqlens = q, k, v, g, beta, cu_seqlens
        self.gates, self.normalize, self.v_first = gates, normalize, v_first
        self.scale = q.shape[3] ** -0.5 if scale is None else checks.number("scale", scale)

    def output(self, name: str, buffer: Tensor | None, dtypes: Sequence[torch.dtype] | None = None) -> Tensor:
        if buffer is None:
            return torch.empty_like(self.v, memory_format=torch.contiguous_format)
        checks.tensor(name, buffer, dtypes or (self.v.dtype,), self.v.device)
        checks.shape(name, buffer, "B, T, HV, V", self.v.shape)
        checks.writable(name, buffer)
        return buffer

    def check_states(
        self, name: str, x: Tensor, rows: int | None, dtypes: Sequence[torch.dtype] = FLOATS, *, written: bool = False
    ) -> None:
        """`rows` states or, with None, a pool of any size."""
        validate.state(name, x, self.k, self.v, rows, self.v_first, dtypes)
        if written:
            checks.writable(name, x)

    def check_pool(
        self, name: str, x: Tensor, slots_name: str, slots: Tensor | None, dtypes: Sequence[torch.dtype] = FLOATS,
        *, written: bool,
    ) -> None:  # fmt: skip
        """A pool and each sequence's slot or, without slots, one state for each sequence."""
        self.check_states(name, x, self.sequences if slots is None else None, dtypes, written=written)
        if slots is not None:
            self.check_indices(slots_name, slots)

    def check_indices(self, name: str, x: Tensor) -> None:
        """One integer for each sequence."""
        checks.tensor(name, x, INDICES, self.v.device)
        checks.shape(name, x, "N", (self.sequences,))

    def check_steps(self, name: str, x: Tensor, axes: str, rows: int | None) -> None:
        """The second axis has room for each of a sequence's tokens, as far as the host can tell."""
        checks.rank(name, x, axes)
        needed = self.v.shape[1] if self.cu_seqlens is None else 1
        if x.shape[1] < needed or (rows is not None and x.shape[0] < rows):
            sizes = f"at least {needed} steps" + ("" if rows is None else f" and {rows} rows")
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{axes}], with {sizes}")

    def check_token_indices(self, name: str, x: Tensor) -> None:
        """One integer for each token of each sequence."""
        checks.tensor(name, x, INDICES, self.v.device)
        self.check_steps(name, x, "N, steps", self.sequences)

    def check_snapshots(self, name: str, x: Tensor, rows: int | None) -> None:
        checks.tensor(name, x, FLOATS, self.v.device)
        self.check_steps(name, x, "rows, steps, HV, V, K", rows)
        checks.shape(name, x, "rows, steps, HV, V, K", (*x.shape[:2], *self.v.shape[2:], self.k.shape[3]))
        checks.writable(name, x)

    def check_offsets(self) -> None:
        """Their values, in an eager call whose operator would not check them as the caller gave them."""
        if self.cu_seqlens is not None and not library.needs_dispatch(self.cu_seqlens) and checks.values_wanted(self.v):
            checks.offsets(self.cu_seqlens, self.v.shape[1])

    def new_states(self, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        key_dim, (_, _, v_heads, value_dim) = self.k.shape[3], self.v.shape
        sizes = (value_dim, key_dim) if self.v_first else (key_dim, value_dim)
        return self.v.new_empty((rows, v_heads, *sizes), dtype=dtype)

    def prefill(
        self,
        out: Tensor,
        initial: Tensor | None,
        final: Tensor | None,
        initial_slots: Tensor | None = None,
        final_slots: Tensor | None = None,
        kept: Tensor | None = None,
        wanted: Checkpoints = Checkpoints(),  # noqa: B008 (it is a tuple)
        out_rows: Tensor | None = None,
        restart: bool = False,
    ) -> None:
        """The chunked forward, with the bits of `gated_delta_rule`. `kept` receives the `wanted` checkpoints.

        See `Call`, and `staging` for the last two.
        """
        kept = kept if self.sequences else None
        rest = (kept, None if kept is None else checkpoints.rows(wanted, self.v, self.cu_seqlens), out_rows)
        self._run(_prefill, _prefill_op, (out, initial, final, initial_slots, final_slots, *rest), (restart,))

    def recur(
        self,
        out: Tensor,
        initial: Tensor | None,
        final: Tensor | None,
        initial_slots: Tensor | None = None,
        final_slots: Tensor | None = None,
        snapshots: Tensor | None = None,
        snapshot_slots: Tensor | None = None,
        accepted: Tensor | None = None,
        parents: Tensor | None = None,
        first_slot: int = 0,
        round_beta: bool = False,
    ) -> None:
        """The recurrence, one token after another. See `Steps`."""
        tensors = (out, initial, final, initial_slots, final_slots, snapshots, snapshot_slots, accepted, parents)
        self._run(_recur, _recur_op, tensors, (first_slot, round_beta))

    def guarded(self, out: Tensor) -> Tensor:
        """`out`, such that a backward through it raises and does not quietly lose the gradient."""
        inputs = (self.q, self.k, self.v, self.g, self.beta, self.gates.A_log, self.gates.dt_bias)
        return library.without_backward(out, *inputs)

    def _run(
        self, direct: Callable[..., None], op: Callable[..., None], own: tuple[Any, ...], options: tuple[Any, ...]
    ) -> None:
        gates = self.gates
        tensors = (self.q, self.k, self.v, self.g, self.beta, self.cu_seqlens, gates.A_log, gates.dt_bias)
        shared = (gates.lower_bound, gates.beta_scale, gates.linear, self.scale, self.normalize, self.v_first)
        if library.needs_dispatch(*tensors, *own):
            with torch.no_grad():
                op(*tensors, *shared, *own, *options)
        else:
            direct(*tensors, *shared, *own, *options)


_SHARED = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? cu_seqlens, Tensor? A_log, Tensor? dt_bias,"
    " float? lower_bound, float? beta_scale, bool linear, float scale, bool normalize, bool v_first, Tensor(a!) out,"
    " Tensor? initial, Tensor(b!)? final, Tensor? initial_slots, Tensor? final_slots"
)


def _unpack(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], Tensor | None, list[Any]]:
    """An operator's arguments as the leading fields of a `Call`, the states kept on the way, and the others."""
    q, k, v, g, beta, cu_seqlens, A_log, dt_bias, lower_bound, beta_scale, linear, *rest = arguments
    scale, normalize, v_first, out, initial, final, initial_slots, final_slots, kept, *rest = rest
    if v_first:
        first = initial if initial is None else initial.mT
        initial, final = first, first if final is initial else final if final is None else final.mT
        kept = kept if kept is None else kept.mT
    gates = GateForm(A_log, dt_bias, lower_bound, beta_scale, linear)
    fields = (q, k, v, g, beta, out, scale, normalize, gates, cu_seqlens, initial, final, initial_slots, final_slots)
    return fields, kept, rest


def _prefill(*arguments: Any) -> None:
    fields, kept, (rows, out_rows, restart) = _unpack(arguments)
    call = Call(*fields)
    call.checkpoints, call.checkpoint_rows = kept, rows
    if kept is not None and rows is not None and checks.values_wanted(call.q):
        validate.checkpoints(call, rows.tolist(), len(kept), None if restart else call.initial_slots)
    plans.will_write(call.out, call.final, kept)
    staging.run(call, out_rows, restart)


def _recur(*arguments: Any) -> None:
    fields, snapshots, rest = _unpack(arguments)
    steps = recurrent.Steps(*fields)
    steps.snapshots = snapshots
    steps.snapshot_slots, steps.accepted, steps.parents, steps.first_slot, steps.round_beta = rest
    plans.will_write(steps.out, steps.final, snapshots)
    recurrent.run(steps)


_prefill_op = inplace.define(
    f"gated_delta_rule_pooled({_SHARED}, Tensor(c!)? checkpoints, Tensor? checkpoint_rows, Tensor? out_rows,"
    " bool restart) -> ()",
    _prefill,
    lambda *arguments: None,
)
_recur_op = inplace.define(
    f"gated_delta_rule_recurrent({_SHARED}, Tensor(c!)? snapshots, Tensor? snapshot_slots, Tensor? accepted,"
    " Tensor? parents, int first_slot, bool round_beta) -> ()",
    _recur,
    lambda *arguments: None,
)
