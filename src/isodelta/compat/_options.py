"""Options that several libraries share, and the reasons for refusing some."""

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._delta.pool import Batch

NO_HEAD_FIRST = "pass [B, T, H, D] tensors; a transposed view will do"
NO_REPLAY = "isodelta has no replay buffers; keep a state for each draft token with intermediate_states_buffer"


def refuse(reason: str, **options: object) -> None:
    """Raise for the first of `options` that is neither None nor False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} is not supported: {reason}")


def check_fused_gate(fused: bool, A_log: Tensor | None, dt_bias: Tensor | None) -> None:
    checks.flag("use_gate_in_kernel", fused)
    if fused and A_log is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    if not fused and (A_log is not None or dt_bias is not None):
        raise ValueError("A_log and dt_bias would have no effect; they need use_gate_in_kernel=True")


def or_constant(gate: Tensor | None, value: float, v: Tensor) -> Tensor:
    """An omitted g or beta, as [B, T, HV]."""
    return v.new_full(v.shape[:3], value, dtype=torch.float32) if gate is None else gate


def check_paired(name: str, value: object, other_name: str, other: object) -> None:
    if (value is None) != (other is None):
        raise ValueError(f"{name} and {other_name} go together; pass both or neither")


def fresh_final(batch: Batch, initial_state: Tensor | None, output_final_state: bool) -> Tensor | None:
    """Check the state arguments of a call without a pool, and allocate the final state if it is wanted."""
    checks.flag("output_final_state", output_final_state)
    if initial_state is not None:
        batch.check_states("initial_state", initial_state, batch.sequences)
    return batch.new_states(batch.sequences) if output_final_state else None
