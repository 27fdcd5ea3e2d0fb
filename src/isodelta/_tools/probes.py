"""Small calls on fixed inputs, which together launch every kernel: for the self-test, digests and sanitizers."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import isodelta
from isodelta import reference
from isodelta.compat import fla, flash_qla, sglang

Tensors = Sequence[Tensor]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GDN, KDA = "gated_delta_rule", "kimi_delta_attention"
LENGTHS = [130, 0, 1, 67]


class Draw:
    """Tensors of multiples of 1/64 in [-2, 2), which owe nothing to torch's generators or to rounding."""

    def __init__(self, seed: str, device: torch.device) -> None:
        self.bytes, self.device = random.Random(seed).randbytes, device

    def __call__(self, *shape: int, dtype: torch.dtype = BF16) -> Tensor:
        values = torch.frombuffer(bytearray(self.bytes(math.prod(shape))), dtype=torch.int8)
        return (values.view(shape).to(dtype) / 64).to(self.device)

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths: Sequence[int]) -> Tensor:
        return self.indices([0, *itertools.accumulate(lengths)])


class Probe(NamedTuple):
    inputs: Tensors
    ours: Callable[..., Any]
    oracle: Callable[..., Any] | None  # None where it would take too long
    differentiable: bool = True


def _named(name: str, inputs: Tensors, **options: Any) -> Probe:
    return Probe(inputs, partial(getattr(isodelta, name), **options), partial(getattr(reference, name), **options))


def _tokens(draw: Draw, rule: str, count: int, sizes: tuple[int, int], dtype: torch.dtype) -> list[Tensor]:
    """q, k, v, the logits g and beta, A_log and dt_bias, for one key head and two value heads."""
    gate = (2, sizes[0]) if rule == KDA else (2,)
    shapes = (1, sizes[0]), (1, sizes[0]), (2, sizes[1]), gate, (2,)
    return [*(draw(1, count, *x, dtype=dtype) for x in shapes), draw(2, dtype=FP32) - 3, draw(*gate, dtype=FP32)]


def _rule(
    draw: Draw, rule: str, sizes: tuple[int, int] = (128, 128), dtype: torch.dtype = BF16,
    lengths: Sequence[int] = LENGTHS, **options: Any,
) -> Probe:  # fmt: skip
    options |= {"cu_seqlens": draw.offsets(lengths), "output_final_state": True}

    def call(library: Any, *x: Tensor) -> Any:
        return getattr(library, rule)(*x[:5], gates=isodelta.Gates(*x[5:7]), initial_state=x[7], **options)

    inputs = [*_tokens(draw, rule, sum(lengths), sizes, dtype), draw(len(lengths), 2, *sizes, dtype=FP32)]
    return Probe(inputs, partial(call, isodelta), partial(call, reference) if sum(lengths) < 500 else None)


def _waves(draw: Draw) -> Probe:
    """With so many heads and tokens, Hopper runs first segments beside the maps."""
    q, k, v, g, beta = (draw(1, 13_900, *x) for x in ((1, 128), (1, 128), (9, 128), (9,), (9,)))
    offsets = draw.indices([3, 70, 13_898])
    ours = partial(isodelta.gated_delta_rule, cu_seqlens=offsets, output_final_state=True, split_time=True)
    return Probe((q, k, v, -g.abs() / 64, beta.abs() / 2), ours, None, False)


def _cache(draw: Draw, rule: str, sizes: tuple[int, int] = (128, 128)) -> Probe:
    """Two histories of 200 tokens through a prefill, a fork, decodes over a tile's end, a verify and a last chunk."""
    slots, spare = draw.indices([2, 0]), draw.indices([1, 3])

    def ours(*x: Tensor) -> Any:
        kind = "kda" if rule == KDA else "gdn"
        cache = isodelta.StateCache(4, 1, 2, *sizes, dtype=BF16, device=draw.device, rule=kind, conv_width=4)
        rows = [y.view(2, 200, *y.shape[2:]) for y in (*x[:5], x[7])]

        def extend(slots: Tensor, start: int, stop: int, drafts: int = 0) -> tuple[Tensor, Tensor]:
            q, k, v, g, beta, raw = (y[:, start:stop] for y in rows)
            convolved = cache.conv(raw, x[8], None, slots, drafts=drafts)
            return cache.extend(q, k, v, g, beta, slots, drafts=drafts, gates=isodelta.Gates(*x[5:7])), convolved

        parts = [extend(spare, 0, 62)]
        cache.copy(spare, slots)
        cache.reset(spare)
        parts += [extend(slots, i, i + 1) for i in range(62, 66)]
        extend(slots, 66, 70, drafts=4)
        cache.commit(slots, draw.indices([0, 0]))
        parts += [extend(slots, 66, 70, drafts=4), extend(slots, 70, 200)]
        return [torch.cat(part, 1) for part in zip(*parts, strict=True)]

    def oracle(*x: Tensor) -> Any:
        *tokens, raw = (y.view(2, 200, *y.shape[2:]) for y in (*x[:5], x[7]))
        out, _ = getattr(reference, rule)(*tokens, gates=isodelta.Gates(*x[5:7]))
        return out, reference.causal_conv1d(raw, x[8])[0]

    channels = 2 * sum(sizes)
    return Probe(
        [*_tokens(draw, rule, 400, sizes, BF16), draw(1, 400, channels), draw(channels, 4)], ours, oracle, False
    )


def _histories(draw: Draw, sizes: tuple[int, int] = (128, 128)) -> Probe:
    """Two histories are loaded, taken 70 tokens further, and read."""
    slots, channels = draw.indices([2, 0]), 2 * sum(sizes)

    def ours(*x: Tensor) -> Any:
        cache = isodelta.StateCache(3, 1, 2, *sizes, dtype=BF16, device=draw.device, conv_width=4)
        cache.load(slots, x[7], conv_state=x[8])
        q, k, v, g, beta = x[:5]
        out = cache.extend(q, k, v, g, beta, slots, gates=isodelta.Gates(*x[5:7]))
        return out, cache.state(slots), cache.conv_state(slots), cache.lengths(slots).float()

    def oracle(*x: Tensor) -> Any:
        options = {"gates": isodelta.Gates(*x[5:7]), "initial_state": x[7], "output_final_state": True}
        return *getattr(reference, GDN)(*x[:5], **options), x[8], x[8].new_full((2,), 70)

    inputs = _tokens(draw, GDN, 140, sizes, BF16)
    inputs[:5] = (x.view(2, 70, *x.shape[2:]) for x in inputs[:5])
    return Probe([*inputs, draw(2, 2, *sizes, dtype=FP32), draw(2, channels, 3)], ours, oracle, False)


def _checkpoints(draw: Draw) -> Probe:
    """The state that enters each tile, in 16 bits and V first. Hopper takes so many streams in clusters of four."""

    @torch.no_grad()
    def ours(*x: Any) -> Any:
        flags = ("use_qk_l2norm_in_kernel", "state_v_first", "return_intermediate_states")
        options: dict[str, Any] = dict.fromkeys(flags, True)
        out, _, states = fla.chunk_gated_delta_rule(*x, **options)
        return out, states[:, 1].mT

    def oracle(*x: Tensor) -> Any:
        first = reference.gated_delta_rule(*(y[:, :64] for y in x), output_final_state=True)[1]
        return reference.gated_delta_rule(*x)[0], first

    q, k, v, g, beta = (x.view(14, 150, *x.shape[2:]) for x in _tokens(draw, GDN, 14 * 150, (128, 128), BF16)[:5])
    return Probe((q, k, v, -g.abs() / 16, beta.abs() / 2), ours, oracle, False)


def _pools(draw: Draw) -> Probe:
    """The adapters' prefill with checkpoints, recurrent decode and convolution, on an engine's own states."""
    offsets, slots = draw.offsets([70, 3]), draw.indices([0, 1])
    options: dict[str, Any] = {"cu_seqlens": offsets, "use_qk_l2norm_in_kernel": True}

    def ours(*x: Tensor) -> Any:
        q, k, v, g, beta, state, raw, taps = x
        pool, history = state.mT.contiguous(), raw.new_zeros(2, 64, 3)
        out, _, _ = sglang.chunk_gated_delta_rule(q, k, v, g, beta, None, pool, slots, **options)
        stepped, _ = fla.fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, initial_state=state, **options)
        return out, pool.mT, stepped, sglang.causal_conv1d_update(raw.mT, history, taps).mT

    def oracle(*x: Tensor) -> Any:
        out, state = reference.gated_delta_rule(*x[:5], cu_seqlens=offsets, initial_state=x[5], output_final_state=True)
        return out, state, out, reference.causal_conv1d(*x[6:])[0]

    q, k, v, g, beta = _tokens(draw, GDN, 73, (32, 32), BF16)[:5]
    inputs = q, k, v, -g.abs() / 16, beta.abs() / 2, draw(2, 2, 32, 32, dtype=FP32), draw(2, 3, 64), draw(64, 4)
    return Probe(inputs, ours, oracle, False)


def _intermediates(draw: Draw, back: bool = False) -> Probe:
    """FlashQLA's summed gates and inverses, or the gradients from its backward, which takes them."""
    q, k, v, g, beta = _tokens(draw, GDN, sum(LENGTHS), (32, 32), BF16)[:5]
    offsets = draw.offsets(LENGTHS)

    def ours(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        sums, inverses, out, *_ = flash_qla.chunk_gated_delta_rule_fwd(q, k, v, g, beta, cu_seqlens=offsets)
        if not back:
            return sums, inverses, out
        return flash_qla.chunk_gated_delta_rule_bwd(q, k, v, sums, beta, inverses, v, cu_seqlens=offsets)[:5]

    return Probe((q, k / 8, v, -g.abs() / 16, beta.abs() / 2), ours, None, False)


def _convolution(draw: Draw) -> Probe:
    options = {"activation": "silu", "cu_seqlens": draw.offsets(LENGTHS), "output_final_state": True}

    def call(library: Any, *x: Tensor) -> Any:
        return library.causal_conv1d(*x[:3], initial_state=x[3], **options)

    inputs = draw(1, sum(LENGTHS), 600), draw(600, 4), draw(600), draw(len(LENGTHS), 600, 3)
    return Probe(inputs, partial(call, isodelta), partial(call, reference))


def _rotation(draw: Draw) -> Probe:
    grid = (2, 8), (3, 12), (5, 12)
    tables = isodelta.Rope3DTables(*(draw(*shape, dtype=FP32) / 2 for shape in grid for _ in ("cos", "sin")))

    def call(library: Any, *x: Tensor) -> Any:
        return *library.rope_3d(*x[:2], tables), *library.rope_3d(
            *x[:2], tables, q_norm_weight=x[2], k_norm_weight=x[3]
        )

    inputs = draw(1, 2, 3, 5, 2, 64), draw(1, 2, 3, 5, 2, 64), draw(64), draw(64)
    return Probe(inputs, partial(call, isodelta), partial(call, reference))


def _norms(draw: Draw, rows: int, width: int) -> Probe:
    def call(library: Any, x: Tensor, other: Tensor, weight: Tensor) -> Any:
        plain = library.l2norm(x), library.rms_norm(x, weight), library.gated_rms_norm(x, other, weight)
        return *plain, *library.add_rms_norm(x, other, weight)

    return Probe((draw(rows, width), draw(rows, width), draw(width)), partial(call, isodelta), partial(call, reference))


def _families(draw: Draw, rows: int = 5) -> Probe:
    def ours(x: Tensor, weight: Tensor) -> Any:
        return [isodelta.rms_norm(x, weight, family=name) for name in ("serving_no_residual", "serving_residual_tree")]

    return Probe((draw(rows, 3000), draw(3000)), ours, lambda *x: [reference.rms_norm(*x)] * 2, False)


def _linear(draw: Draw) -> Probe:
    return Probe((draw(300, 200), draw(136, 200), draw(136)), isodelta.linear, torch.nn.functional.linear)


def _inexact(draw: Draw, make: Callable[[Draw], Probe], dtype: torch.dtype = FP32) -> Probe:
    """Short sums of drawn values' products are exact in any order. Those of their thirds round, so the order shows."""
    probe = make(draw)
    return probe._replace(inputs=[(x.float() * (1 / 3)).to(dtype) for x in probe.inputs])


PROBES: dict[str, Callable[[Draw], Probe]] = {
    "gdn": partial(_rule, rule=GDN),
    "gdn_fp16": partial(_rule, rule=GDN, dtype=FP16),
    "gdn_fp32": partial(_rule, rule=GDN, sizes=(32, 48), dtype=FP32),
    "gdn_96x192": partial(_rule, rule=GDN, sizes=(96, 192)),
    # On Hopper the number of streams picks the shape of cluster.
    **{f"gdn_{n}_sequences": partial(_rule, rule=GDN, lengths=[150] * n) for n in (14, 30, 66)},
    "gdn_split": partial(_rule, rule=GDN, split_time=64),
    "gdn_split_long": partial(_rule, rule=GDN, lengths=[4300], split_time=2112),
    "gdn_split_waves": _waves,
    "gdn_split_32x48": partial(_rule, rule=GDN, sizes=(32, 48), split_time=64),
    "gdn_cache": partial(_cache, rule=GDN),
    "gdn_cache_32x48": partial(_cache, rule=GDN, sizes=(32, 48)),
    "histories": _histories,
    "histories_32x48": partial(_histories, sizes=(32, 48)),
    "kda": partial(_rule, rule=KDA),
    "kda_32x48": partial(_rule, rule=KDA, sizes=(32, 48)),
    "kda_cache": partial(_cache, rule=KDA),
    "pools": _pools,
    "checkpoints": _checkpoints,
    "intermediates": _intermediates,
    "from_intermediates": partial(_intermediates, back=True),
    "convolution": _convolution,
    "convolution_fp32": partial(_inexact, make=_convolution),
    "norms": partial(_norms, rows=70, width=128),
    "norms_fp32": partial(_inexact, make=partial(_norms, rows=70, width=128)),
    "norms_odd": partial(_norms, rows=5, width=3001),
    "norms_odd_fp32": partial(_inexact, make=partial(_norms, rows=40, width=3001)),
    "norms_wide": partial(_norms, rows=3, width=40000),
    "norms_wide_odd": partial(_norms, rows=3, width=40001),
    "norms_widest": partial(_norms, rows=2, width=1_100_000),
    "norm_families": _families,
    "norm_families_fp32": partial(_inexact, make=partial(_families, rows=40)),
    "rotation": _rotation,
    "linear": _linear,
    "linear_fp16": partial(_inexact, make=_linear, dtype=FP16),
}


def results(name: str, device: torch.device, *, oracle: bool = False) -> list[Tensor] | None:
    """The outputs and then the gradients. With `oracle` they are in float64, or None if the probe has none."""
    probe = PROBES[name](draw := Draw(name, device))
    if (call := probe.oracle if oracle else probe.ours) is None:
        return None
    inputs = [(x.double() if oracle else x).requires_grad_(probe.differentiable) for x in probe.inputs]
    outputs = [result] if isinstance(result := call(*inputs), Tensor) else list(result)
    if probe.differentiable:
        outputs += torch.autograd.grad(outputs, inputs, [draw(*x.shape, dtype=x.dtype) for x in outputs])
    return [x.detach() for x in outputs]
