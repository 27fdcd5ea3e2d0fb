from dataclasses import dataclass

import torch
from rowtools import randn, with_gradients

import isodelta


@dataclass
class Case:
    """Inputs, and gradients for both outputs."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    state: torch.Tensor
    dy: torch.Tensor
    dfinal: torch.Tensor
    cu_seqlens: torch.Tensor | None

    @classmethod
    def make(cls, device, dtype, tokens, channels=64, width=4, batch=1, offsets=None):
        sequences = batch if offsets is None else len(offsets) - 1
        rows, states = (batch, tokens, channels), (sequences, channels, width - 1)
        shapes = rows, (channels, width), (channels,), states, rows, states
        cu_seqlens = None if offsets is None else torch.tensor(offsets, dtype=torch.int32, device=device)
        return cls(*(randn(*shape, dtype=dtype, device=device) for shape in shapes), cu_seqlens)

    def run(self, activation="silu", exact=False):
        """y, the final state, and the gradients of x, the initial state, the weight and the bias."""

        def call(x, state, weight, bias):
            convolve = (isodelta.reference if exact else isodelta).causal_conv1d
            options = {"activation": activation, "cu_seqlens": self.cu_seqlens, "output_final_state": True}
            return convolve(x, weight, bias, initial_state=state, **options)

        inputs = self.x, self.state, self.weight, self.bias
        return with_gradients(call, [x.double() if exact else x for x in inputs], [self.dy, self.dfinal])
