"""What is particular to the Hopper step. tests/cache holds what every path of the cache must do."""

import collections
import re
import subprocess

import pytest
import torch
from cache.streams import Model
from compare import assert_same_bits
from delta.cases import offsets_of

triton = pytest.importorskip("triton")

from hopper.test_compiled import SPILLS_MORE  # noqa: E402

import isodelta  # noqa: E402
from isodelta._delta import history  # noqa: E402
from isodelta._delta.call import Call, GateForm  # noqa: E402
from isodelta._delta.hopper import driver, forward  # noqa: E402
from isodelta._delta.hopper.step import extend, kernel, stages  # noqa: E402
from isodelta._delta.hopper.step.kda import kernel as kda  # noqa: E402
from isodelta.cache import ops  # noqa: E402

DTYPES = [torch.bfloat16, torch.float16]


def awkward_states():
    """Any bits but NaN. Half are ties of bf16 or next to one, some of them at the ends of the range."""
    high = torch.randint(-(2**15), 2**15, (3, 128, 128), dtype=torch.int32)
    high[0, 0, :6] = torch.tensor([0, -(2**15), 0x7F7F, -0x81, 0x7F80, 0x007F])
    ties, others = 0x8000 + torch.randint_like(high, -1, 2), torch.randint_like(high, 2**16)
    states = (high << 16 | torch.where(torch.rand(high.shape) < 0.5, ties, others)).view(torch.float32)
    return torch.where(states.isnan(), torch.inf, states)


def loaded(states, dtype):
    """The bytes in which slots hold these states, and the states as they come back."""
    cache, slots = isodelta.StateCache(3, 1, 1, 128, 128, dtype=dtype, device="cuda"), torch.arange(3, device="cuda")
    cache.load(slots, states[:, None].cuda())
    return cache.storage[0, :, 0, ops.geometry_of(cache.format).state_at :].cpu(), cache.state(slots)[:, 0].cpu()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_packed_state_keeps_every_bit_and_begins_with_its_rounding(dtype):
    states = awkward_states()
    packed, again = loaded(states, dtype)
    assert_same_bits(again, states)
    rounded = packed[:, : 2 * 128 * 128].view(dtype).view(3, 2, 8, 4, 8, 4, 2, 2, 2)
    half, strip, warp, row, pair, right, lower, odd = 1, 5, 2, 3, 1, 1, 0, 1  # one register of one thread
    key, value = 16 * strip + 8 * right + 2 * pair + odd, 64 * half + 16 * warp + 8 * lower + row
    assert_same_bits(rounded[:, half, strip, warp, row, pair, right, lower, odd], states[:, key, value].to(dtype))
    assert not loaded(torch.zeros_like(states), dtype)[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_packed_nan_stays_one(dtype):
    bits = torch.tensor([0x7FFFFFFF, 0x7F800001, 0x7FC00000, -1], dtype=torch.int32)
    assert loaded(bits.view(torch.float32).repeat(3, 128, 32), dtype)[1].isnan().all()


def geometry_of(dtype, group=2, conv_width=0, rule="gdn"):
    return ops.geometry_of(history.format_of("hopper", rule, dtype, group, 128, 128, conv_width, 8))


@pytest.mark.parametrize(("group", "conv_width"), [(1, 0), (2, 0), (2, 4), (4, 4)])
def test_a_slot_is_at_most_1_6_plain_states(group, conv_width):
    assert geometry_of(torch.bfloat16, group, conv_width).size <= 1.6 * group * 4 * 128 * 128


def arguments_of(dtype, mixed, rule="gdn"):
    x, gate, i = torch.empty(1, 256, 2, 128, dtype=dtype), torch.empty(1, 256, 2), torch.zeros(3, dtype=torch.int32)
    gates = GateForm(torch.empty(2), x[0, 0] if rule == "kda" else gate[0, 0], None, 1.0) if mixed else GateForm()
    storage = torch.empty(1, 2, (geometry := geometry_of(dtype, 1, 0, rule)).size, dtype=torch.uint8)
    asked = history.Requests(storage, geometry, i, *((i, i, i) if mixed else (0, None, None)))
    call = Call(x, x, x, x if rule == "kda" else gate, gate, x, 1.0, True, gates, i if mixed else None)
    return extend.arguments(*extend.describe(call, asked)[1])


@pytest.fixture
def opcodes_of(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(triton.knobs.nvidia, "dump_ptxas_log", True)
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)

    def build(variant, blocks=1):
        compiled, log = variant.compile(blocks), capsys.readouterr().out
        assert "registers" in log
        assert not re.findall(r".*(?:C75\d\d|warning).*", log), "ptxas serialised, or added a wait or a fence"
        assert compiled.metadata.shared == 4, "Gluon's own shared memory would be ours"
        (path := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", path], text=True)
        return collections.Counter(re.findall(r"/\*\w{4,5}\*/\s+(?:@\S+ )?(\w+)", sass))

    return build


@pytest.mark.parametrize(("dtype", "mixed"), [(torch.bfloat16, False), (torch.float16, True)])
def test_three_blocks_fit_and_products_overlap(dtype, mixed, opcodes_of):
    opcodes = opcodes_of(extend.variant_of(arguments_of(dtype, mixed)[0]))
    assert opcodes["HGMMA"] > 0 and opcodes["STL"] <= 8 + 4  # a state that only drafts lead to, and next to no spills
    assert kernel.RESIDENT * (stages.SHARED + 1024) <= 228 * 1024


def test_three_blocks_of_kda_fit(opcodes_of):
    opcodes = opcodes_of(extend.variant_of(arguments_of(torch.bfloat16, False, "kda")[0]))
    assert opcodes["HMMA"] > 0 and opcodes["STL"] <= 8 + 8
    assert kda.RESIDENT * (kda.SHARED + 1024) <= 228 * 1024


@pytest.mark.parametrize(("rule", "blocks"), [("gdn", 1), ("gdn", 2), ("kda", 4)])
def test_the_forward_has_registers_for_the_slots_form(rule, blocks, opcodes_of):
    variant = driver.Variant.of(forward.gated_delta_forward, arguments_of(torch.bfloat16, True, rule)[1])
    opcodes = opcodes_of(variant, blocks)
    assert opcodes["HGMMA"] > 0 and opcodes["STL"] <= 8 * SPILLS_MORE


def served(model, heads, v_heads, sequences, length):
    """A cache, tokens [N, T, ...] for it with the gates of `model`'s kind, and their outputs in one call."""
    q, k, v = (model.randn(sequences, length, count, 128) for count in (heads, heads, v_heads))
    tokens = [q, k, v, model.randn(sequences, length, v_heads), model.randn(sequences, length, v_heads)]
    if model.dtype == torch.float16:  # keys that need their powers of two
        tokens[1] = (k * 10 ** (5 * torch.rand_like(k[..., :1], dtype=torch.float32) - 3)).half()
    gates = isodelta.Gates(*torch.randn(2, v_heads, device=model.device) - 2)
    cache = isodelta.StateCache(sequences, heads, v_heads, 128, 128, dtype=model.dtype, device=model.device)
    offsets = length * torch.arange(sequences + 1, dtype=torch.int32, device=model.device)
    states = {"initial_state": torch.zeros(sequences, v_heads, 128, 128, device=model.device)}
    packed = (x.flatten(0, 1)[None] for x in tokens)
    expected, _ = isodelta.gated_delta_rule(*packed, gates=gates, cu_seqlens=offsets, output_final_state=True, **states)
    return cache, tokens, gates, expected.view_as(v)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "v_heads", "sequences"), [(1, 1, 2), (3, 9, 5), (1, 700, 1)])
def test_value_heads_share_the_keys_that_overwrite_old_ones(dtype, heads, v_heads, sequences):
    """700 blocks do not run at once, so the first are through before the last have read a key."""
    model = Model(torch.device("cuda:0"), dtype, 128, 128)
    cache, tokens, gates, expected = served(model, heads, v_heads, sequences, 400)
    slots, pieces = model.indices(list(range(sequences))), (x.split([50, 60, 1, 200, 70, 19], 1) for x in tokens)
    outputs = [cache.extend(*piece, slots, gates=gates) for piece in zip(*pieces, strict=True)]
    assert_same_bits(torch.cat(outputs, 1), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("sequences", "rest"), [(1, 30), (2, 700), (5, 130), (24, 300)])
def test_prefills_continue_inside_a_tile_in_every_shape_of_cluster(sequences, rest):
    """There is room for the images of 21 such sequences."""
    model = Model(torch.device("cuda:0"), torch.bfloat16, 128, 128)
    cache, tokens, gates, expected = served(model, 16, 32, sequences, 64 + 2 * rest)
    slots, done = model.indices(list(range(sequences))), [0] * sequences
    for lengths in ([(63 + 29 * n) % 64 for n in range(sequences)], [rest] * sequences, [rest] * sequences):
        pieces = [slice(start, start + length) for start, length in zip(done, lengths, strict=True)]
        *inputs, wanted = (torch.cat([x[n, p] for n, p in enumerate(pieces)])[None] for x in (*tokens, expected))
        offsets, done = model.indices(offsets_of(lengths)), [piece.stop for piece in pieces]
        assert_same_bits(cache.extend(*inputs, slots, cu_seqlens=offsets, gates=gates), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [20, 45])
def test_verify_starts_folding_sequences_first_and_forgets_none(sequences):
    model = Model(torch.device("cuda:0"), torch.bfloat16, 128, 128)
    cache, tokens, gates, expected = served(model, 16, 32, sequences, 200)
    rows = torch.arange(sequences, device=model.device)[:, None]
    slots = torch.where(rows % 7 == 3, -1, sequences - 1 - rows)[:, 0].int()
    lengths = torch.zeros_like(rows)
    for _ in range(48):
        window = rows, lengths + torch.arange(4, device=model.device)
        out = cache.extend(*(x[window] for x in tokens), slots, drafts=4, gates=gates)
        assert_same_bits(out, torch.where(slots[:, None, None, None] < 0, 0, expected[window]))
        counts = torch.randint_like(rows, 1, 5)
        cache.commit(slots, counts[:, 0].int())
        lengths += counts


@pytest.mark.gpu
def test_more_sequences_than_a_grid_is_high():
    model = Model(torch.device("cuda:0"), torch.bfloat16, 128, 128)
    cache, tokens, gates, expected = served(model, 1, 1, 2, 1)
    slots = torch.full((70001,), -1, dtype=torch.int32, device=model.device)
    slots[[1, -1]] = model.indices([0, 1])
    out = cache.extend(*(x[slots.clamp(min=0)] for x in tokens), slots, gates=gates)
    assert_same_bits(out[[1, -1]], expected)
    assert not out[slots < 0].any()
