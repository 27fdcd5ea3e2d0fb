"""The matrix product as a module."""

import torch
from torch import Tensor

from isodelta._linear import api


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `isodelta.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return api.linear(input, self.weight, self.bias)
