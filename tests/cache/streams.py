"""A layer's convolution and rule, run through a cache and in one call.

On a GPU each absent tensor compiles a kernel, so all calls have fused gates, and few forms are used.
"""

from typing import NamedTuple

import torch
from compare import assert_same_bits
from delta.cases import offsets_of

import isodelta

HEADS, V_HEADS, WIDTH = 2, 4, 4


class Model:
    """Tokens are rows [T, width]: the convolution's input, which is also q, k and v, then the two gates' logits."""

    def __init__(self, device, dtype, key_dim, value_dim, rule="gdn"):
        self.device, self.dtype, self.key_dim, self.value_dim, self.rule = device, dtype, key_dim, value_dim, rule
        name = "kimi_delta_attention" if rule == "kda" else "gated_delta_rule"
        self.forward, self.oracle = getattr(isodelta, name), getattr(isodelta.reference, name)
        self.channels = 2 * HEADS * key_dim + V_HEADS * value_dim
        self.decays = (V_HEADS, key_dim) if rule == "kda" else (V_HEADS,)
        self.gates = isodelta.Gates(torch.randn(V_HEADS, device=device) - 4, torch.randn(self.decays, device=device))
        self.weight, self.bias = torch.randn(self.channels, WIDTH, device=device), self.randn(self.channels)

    def randn(self, *shape):
        return torch.randn(*shape, dtype=self.dtype, device=self.device)

    def tokens(self, length):
        return self.randn(length, -(-(self.channels + self.gates.dt_bias.numel() + V_HEADS) // 8) * 8)

    def indices(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def split(self, x):
        """Views of [B, T, width], as from a fused projection whose rows are aligned."""
        keys, decays = HEADS * self.key_dim, self.gates.dt_bias.numel()
        widths = [keys, keys, V_HEADS * self.value_dim, decays, V_HEADS]
        q, k, v, g, beta = x[..., : sum(widths)].split(widths, 2)
        q, k, v = q.unflatten(2, (HEADS, -1)), k.unflatten(2, (HEADS, -1)), v.unflatten(2, (V_HEADS, -1))
        return q, k, v, g.unflatten(2, self.decays), beta

    def cache(self, slots, heads=HEADS, **options):
        options = {"dtype": self.dtype, "device": self.device, "rule": self.rule, "conv_width": WIDTH} | options
        return isodelta.StateCache(slots, heads, heads * V_HEADS // HEADS, self.key_dim, self.value_dim, **options)

    def call(self, cache, x, slots, **options):
        """[B, T, o and y]."""
        rule = {name: options.pop(name) for name in ("normalize_qk", "scale") if name in options}
        o = cache.extend(*self.split(x), slots, gates=self.gates, **rule, **options)
        y = cache.conv(x[..., : self.channels], self.weight, self.bias, slots, activation="silu", **options)
        return torch.cat((o.flatten(2), y), 2)

    def packed(self, cache, pieces, slots, drafts=None, snapshot=None, **options):
        """Each piece's outputs. `snapshot` is two lists."""
        lengths, none = [len(x) for x in pieces], [0] * len(pieces)
        options |= {"cu_seqlens": self.indices(offsets_of(lengths)), "drafts": self.indices(drafts or none)}
        options["snapshot"] = tuple(map(self.indices, snapshot or (none, [-1] * len(pieces))))
        return self.call(cache, torch.cat(pieces)[None], self.indices(slots), **options)[0].split(lengths)

    def dense(self, cache, pieces, slots, **options):
        return self.call(cache, torch.stack(pieces), self.indices(slots), **options)

    def whole(self, x, state=None, conv_state=None, **options):
        """The tokens in one call of the training forward."""
        if state is None:
            state = torch.zeros(V_HEADS, self.key_dim, self.value_dim, device=self.device)
        if conv_state is None:
            conv_state = x.new_zeros(self.channels, WIDTH - 1)
        shared = {"cu_seqlens": self.indices([0, len(x)]), "output_final_state": True}
        o, state = self.forward(*self.split(x[None]), gates=self.gates, initial_state=state[None], **shared, **options)
        y, conv_state = isodelta.causal_conv1d(
            x[None, :, : self.channels],
            self.weight,
            self.bias,
            activation="silu",
            initial_state=conv_state[None],
            **shared,
        )
        return Whole(torch.cat((o.flatten(2), y), 2)[0], state[0], conv_state[0])

    def assert_holds(self, cache, slot, x, layer=0, **options):
        """The slot's committed history is x."""
        whole, slots = self.whole(x, **options), self.indices([slot])
        assert cache.lengths(slots, layer=layer).tolist() == [len(x)]
        assert_same_bits(cache.state(slots, layer=layer)[0], whole.state)
        assert_same_bits(cache.conv_state(slots, layer=layer)[0], whole.conv_state)

    def assert_continues(self, actual, *pieces, **options):
        """`actual` are the outputs of the last piece, after the others."""
        x = torch.cat(pieces)
        assert_same_bits(actual, self.whole(x, **options).outputs[len(x) - len(pieces[-1]) :])


class Whole(NamedTuple):
    outputs: torch.Tensor
    state: torch.Tensor
    conv_state: torch.Tensor
