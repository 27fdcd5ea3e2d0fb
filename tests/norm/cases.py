"""Each norm as a function of its row tensors and, last, its weight."""

from dataclasses import dataclass, field

import torch
from rowtools import randn, with_gradients

import isodelta


@dataclass
class Norm:
    name: str
    streams: int = 1
    options: dict = field(default_factory=dict)

    def __call__(self, *inputs):
        return getattr(isodelta, self.name)(*inputs, **self.options)

    def exact(self, *inputs):
        options = {name: value for name, value in self.options.items() if name != "family"}
        return getattr(isodelta.reference, self.name)(*inputs, **options)

    def inputs(self, shape, dtype, device):
        """The row tensors, the weight if there is one, and gradients for the outputs."""
        tensors = [randn(*shape, dtype=dtype, device=device) for _ in range(self.streams + 2)]
        weights = [] if self.name == "l2norm" else [randn(shape[-1], dtype=dtype, device=device)]
        return tensors[2:], weights, tensors[:2]

    def per_row(self, tensors, weights, cotangents):
        """The outputs, and every gradient but the weight's."""
        results = with_gradients(self, tensors + weights, cotangents)
        return results[: len(results) - len(weights)]

    def oracle(self, inputs, cotangents):
        return with_gradients(self.exact, [x.to(torch.float64) for x in inputs], cotangents)


NORMS = {
    "l2": Norm("l2norm"),
    "rms": Norm("rms_norm"),
    "no_residual": Norm("rms_norm", 1, {"family": "serving_no_residual", "zero_centered": True}),
    "add": Norm("add_rms_norm", 2, {"zero_centered": True}),
    "residual_tree": Norm("add_rms_norm", 2, {"family": "serving_residual_tree"}),
    "silu": Norm("gated_rms_norm", 2),
    "sigmoid": Norm("gated_rms_norm", 2, {"activation": "sigmoid"}),
}
