"""Context parallelism: one packed batch, whose tokens are sharded over the ranks of a process group.

Every rank of the group makes the same calls, forward and backward. Tensors with a token axis hold this rank's tokens.
Parameters and initial states are the same on all ranks. Their gradients, and final states, are this rank's share:
their sum over the group is the whole.
"""

from isodelta.distributed.context import Context
from isodelta.distributed.conv import causal_conv1d
from isodelta.distributed.delta import gated_delta_rule, kimi_delta_attention

__all__ = ["Context", "causal_conv1d", "gated_delta_rule", "kimi_delta_attention"]
