"""Accuracy and bits. These tests also run in Triton's interpreter."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from compare import assert_same_bits
from conv.cases import Case
from rowtools import DTYPES, HALF, INTERPRETED, assert_accurate, assert_all_same, views, with_gradients

import isodelta

LONG = 19 if INTERPRETED else 520  # past a tile of the forward, and outside the interpreter past two of the backward
END = LONG + 21
RAGGED = [2, 2, 3, 5, 5, 5 + LONG, END, END]


@pytest.mark.parametrize("width", range(2, 9))
def test_every_width_against_the_oracle(width, device):
    dtype, activation = DTYPES[width % len(DTYPES)], None if width % 3 == 0 else "silu"
    shape = {"tokens": LONG} if INTERPRETED and width != 4 else {"tokens": END + 3, "offsets": RAGGED}
    case = Case.make(device, dtype, channels=(24, 7, 1100)[width % 3] if width < 6 else 16, width=width, **shape)
    assert_accurate(case.run(activation), case.run(activation, exact=True))


@pytest.mark.parametrize("tokens", [5, LONG])  # one share of the filter's gradient, and several
@pytest.mark.parametrize("wider", ["weight", "bias"])
def test_the_weight_and_the_bias_get_gradients_of_their_own_dtype(wider, tokens, device):
    case = Case.make(device, HALF, tokens, width=3)
    both = replace(case, weight=case.weight.float(), bias=case.bias.float()).run()[4:]
    mixed = replace(case, **{wider: getattr(case, wider).float()})
    assert_all_same(mixed.run()[4:], [both[0].to(mixed.weight.dtype), both[1].to(mixed.bias.dtype)])
    assert_all_same(case.run()[4:], [x.to(HALF) for x in both])


@pytest.mark.parametrize("channels", [129] if INTERPRETED else [65, 257, 522, 4098])
def test_channels_that_fill_no_whole_block(channels, device):
    case = Case.make(device, HALF, 17 if INTERPRETED else LONG, channels)
    assert_accurate(case.run(), case.run(exact=True))


@pytest.mark.parametrize("channels", [120] if INTERPRETED else [3, 65, 100, 333])
def test_narrow_rows_have_the_bits_of_wider_ones(channels, device):
    """Their backward walks several parts of a tile side by side. Sequences end on both sides of each kind of edge."""
    lengths = [254] if INTERPRETED else [0, 1, 124, 125, 126, 128, 253, 254, 250, 874, 875, 877, 2, 4000]
    offsets = list(itertools.accumulate(lengths, initial=0 if INTERPRETED else 5))
    wide = Case.make(device, HALF, offsets[-1] + (not INTERPRETED), channels if INTERPRETED else 384, offsets=offsets)
    axes = {"x": 2, "weight": 0, "bias": 0, "state": 1, "dy": 2, "dfinal": 1}
    case = replace(wide, **{n: getattr(wide, n).narrow(axis, 0, channels).contiguous() for n, axis in axes.items()})
    assert_accurate(results := case.run(), case.run(exact=True))
    if not INTERPRETED:
        expected = (x.narrow(2 - i % 2, 0, channels).contiguous() for i, x in enumerate(wide.run()[:4]))
        assert_all_same(results[:4], list(expected))


@pytest.mark.parametrize("channels", [1, 65])
def test_every_part_of_a_tile_reaches_the_filters_gradient(channels, device):
    case = Case.make(device, torch.float32, 600 if INTERPRETED else 60_000, channels)
    case = replace(case, x=case.x.abs(), dy=case.dy.abs())  # or a lone channel's sums may cancel
    assert_accurate(case.run(None), case.run(None, exact=True))


def test_a_dense_batch_without_bias_or_state(device):
    case = Case.make(device, torch.float32, 256, batch=1 if INTERPRETED else 2)
    results, exact = (
        with_gradients(
            lambda x, w, f=f: f.causal_conv1d(x, w, activation="swish"), [case.x.to(t), case.weight.to(t)], [case.dy]
        )
        for f, t in ((isodelta, torch.float32), (isodelta.reference, torch.float64))
    )
    assert_accurate(results, exact)


def test_a_sequence_is_the_same_alone_dense_or_packed(device):
    case = Case.make(device, HALF, END + 3, offsets=RAGGED)
    case.x[:, :2] = case.x[:, END:] = case.dy[:, :2] = case.dy[:, END:] = torch.nan
    y, final, dx, dstate, dweight, dbias = results = case.run()
    assert dweight.isfinite().all() and dbias.isfinite().all()
    for rows in (y, dx):
        assert_same_bits(torch.cat([rows[0, :2], rows[0, END:]]), rows.new_zeros(5, 64))
    for n, (start, end) in enumerate(itertools.pairwise(RAGGED)):
        x, dy = (rows[:, start:end] for rows in (case.x, case.dy))
        alone = replace(case, x=x, dy=dy, state=case.state[n : n + 1], dfinal=case.dfinal[n : n + 1], cu_seqlens=None)
        assert_all_same(alone.run()[:4], [y[:, start:end], final[n : n + 1], dx[:, start:end], dstate[n : n + 1]])
    assert_all_same(case.run(), results)


def test_nan_stays_in_its_sequence(device):
    case = Case.make(device, HALF, 12, offsets=[0, 5, 7, 12])
    clean = case.run()
    case.x[:, 5:7] = case.dy[:, 5:7] = case.state[1] = case.dfinal[1] = torch.nan
    others = [*range(5), *range(7, 12)]
    for i, (actual, expected) in enumerate(zip(case.run()[:4], clean, strict=False)):
        index = [0, 2] if i % 2 else (0, others)
        assert_same_bits(actual[index], expected[index])


def test_cut_anywhere(device):
    """Prefill, chunks and single steps, and no state against a zero one."""
    case = Case.make(device, HALF, 40, batch=2)
    options = {"activation": "silu", "output_final_state": True}
    expected = isodelta.causal_conv1d(case.x, case.weight, case.bias, **options)
    state, pieces = torch.zeros_like(case.state), []
    for x in case.x.split([1, 1, 0, 23, 2, 1, 4, 8], 1):
        y, state = isodelta.causal_conv1d(x, case.weight, case.bias, initial_state=state, **options)
        pieces.append(y)
    assert_all_same([torch.cat(pieces, 1), state], expected)


def test_a_channel_does_not_depend_on_the_others(device):
    case = Case.make(device, HALF, 21)
    part = Case(
        case.x[..., 5:12],
        case.weight[5:12],
        case.bias[5:12],
        case.state[:, 5:12],
        case.dy[..., 5:12],
        case.dfinal[:, 5:12],
        None,
    )
    y, _, dx, *_ = case.run()
    assert_all_same(part.run()[0:3:2], [y[..., 5:12], dx[..., 5:12]])


def test_strides_and_alignment_change_no_bit(device):
    case = Case.make(device, HALF, 5, batch=2)
    expected = case.run()
    weight, bias = case.weight.T.contiguous().T, case.bias.repeat_interleave(2)[::2]
    state, dfinal = case.state.mT.contiguous().mT, case.dfinal.mT.contiguous().mT
    for x, dy in zip(views(case.x), views(case.dy), strict=True):
        assert_all_same(Case(x, weight, bias, state, dy, dfinal, None).run(), expected)


def test_sliced_int64_offsets_and_an_fp32_state(device):
    case = Case.make(device, HALF, 20, offsets=[0, 1, 20])
    other = replace(case, cu_seqlens=case.cu_seqlens.long().repeat_interleave(2)[1::2], state=case.state.float())
    assert_all_same(other.run()[:3], case.run()[:3])


@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 0, "batch": 2},
        {"tokens": 5, "batch": 0},
        {"tokens": 0, "offsets": [0, 0]},
        {"tokens": 3, "offsets": [0]},
        {"tokens": 3, "channels": 0},
    ],
    ids=str,
)
def test_empty_calls_pass_the_state_through(shape, device):
    case = Case.make(device, HALF, **shape)
    y, final, dx, dstate, dweight, dbias = case.run()
    assert_all_same([final, dstate], [case.state, case.dfinal])
    assert not any(x.any() for x in (y, dx, dweight, dbias))


def test_random_packings(device):
    choose = random.Random(0)
    for count in (3, 130) if INTERPRETED else (1, 2, 5, 30, 127, 128, 129, 700):
        lengths = choose.choices(
            [0, 1, 2, 3, 15, 16, 17, 64], [400 if INTERPRETED and count > 100 else 1, 9, 1, 1, 1, 1, 1, 1], k=count
        )
        offsets = list(itertools.accumulate(lengths, initial=choose.choice([0, 32, 45])))
        case = Case.make(device, HALF, offsets[-1] + choose.choice([0, 1, 70]), offsets=offsets)
        arguments = {"cu_seqlens": case.cu_seqlens, "initial_state": case.state, "output_final_state": True}
        results, exact = (
            f.causal_conv1d(case.x, case.weight, case.bias, activation="silu", **arguments)
            for f in (isodelta, isodelta.reference)
        )
        assert_accurate(results, exact)


@pytest.mark.parametrize(
    ("offsets", "sound"),
    [([0, 3, 2, 20], 1), ([0, 3, 21, 30], 1), ([-1, 3, 9, 20], 0), ([0, 3, 9, 2**31 - 1], 2)],
    ids=str,
)
@pytest.mark.parametrize("channels", [65] if INTERPRETED else [64, 65])
def test_bad_offsets_give_nan(offsets, sound, channels, kernel_device):
    case = Case.make(kernel_device, HALF, 20, channels, offsets=offsets)
    end = offsets[sound] if sound else 0
    good = replace(
        case, cu_seqlens=case.cu_seqlens[: sound + 1].clamp(min=0), state=case.state[:sound], dfinal=case.dfinal[:sound]
    )
    for i, (actual, expected) in enumerate(zip(case.run()[:4], good.run(), strict=False)):
        actual, expected, cut = (actual, expected, sound) if i % 2 else (actual[0], expected[0], end)
        assert_same_bits(actual[:cut], expected[:cut])
        assert actual[cut:].isnan().all()
