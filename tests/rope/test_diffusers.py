"""Against diffusers' own modules."""

import copy
from unittest import mock

import pytest
import torch
from compare import assert_same_bits, relative_error
from rope.test_values import inputs
from rowtools import DTYPES, assert_all_same, with_gradients

import isodelta
from isodelta.integrations.diffusers import disable, enable


@pytest.fixture(scope="module")
def ltx():
    return pytest.importorskip("diffusers.models.autoencoders.ltx2_diffusion_decoder")


@pytest.mark.parametrize(
    ("head_dim", "dtype"), [(64, dtype) for dtype in DTYPES] + [(8, DTYPES[0]), (24, DTYPES[0])], ids=str
)
@pytest.mark.parametrize("times", [None, [0.5, -3.25, 1000]], ids=str)
def test_the_same_bits_and_gradients(ltx, head_dim, dtype, times, device):
    q, k, dq, dk, _ = inputs(device, dtype, head_dim)
    times = times and torch.tensor(times)
    module = ltx.LTX2VideoVaeRotaryPosEmbed3D(head_dim, 500.0)
    tables = isodelta.rope_3d_tables(3 if times is None else times, 4, 5, head_dim, base=500, device=device)
    results = with_gradients(lambda q, k: isodelta.rope_3d(q, k, tables, q_scale=0.3), [q, k], [dq, dk])
    assert_all_same(results, with_gradients(lambda q, k: (module(q * 0.3, times), module(k, times)), [q, k], [dq, dk]))


def test_the_split_of_every_head_size(ltx):
    for head_dim in range(8, 520, 8):
        split = tuple(2 * table.shape[1] for table in isodelta.rope_3d_tables(1, 1, 1, head_dim)[::2])
        assert split == ltx.LTX2VideoVaeRotaryPosEmbed3D(head_dim).rope_dim_split


@pytest.mark.gpu
def test_past_2_to_the_31_elements(ltx):
    q = torch.empty(1, 129, 128, 128, 16, 64, dtype=torch.bfloat16, device="cuda").normal_()
    expected = ltx.LTX2VideoVaeRotaryPosEmbed3D(64)(q[:, -2:], torch.tensor([127, 128]))
    for result in isodelta.rope_3d(q, q, isodelta.rope_3d_tables(129, 128, 128, 64, device="cuda")):
        assert_same_bits(result[:, -2:], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_inside_an_attention_layer(ltx, dtype, device):
    layer = ltx.LTX2VideoVaeNeighborhoodAttention(128, (3, 3, 3)).to(device, dtype)
    for norm in (layer.norm_q, layer.norm_k):
        norm.weight.data.normal_()
    x, times = torch.randn(1, 3, 4, 5, 128, device=device).to(dtype), torch.tensor([0.5, 2, 7])
    with torch.no_grad():
        expected, counted = layer.project_qkv(x, times), layer.project_qkv(x)
        enable(layer)
        with torch.inference_mode():
            assert_all_same(layer.project_qkv(x), counted)
        with torch.enable_grad():
            assert_all_same([y.detach() for y in layer.project_qkv(x)], counted)
        assert_all_same(layer.project_qkv(x, times), expected)
        enable(layer, fuse_norm=True)
        twin = copy.deepcopy(layer)
        layer.to_q.weight.zero_()
        for actual, wanted in zip(twin.project_qkv(x, times), expected, strict=True):
            assert relative_error(actual, wanted) < torch.finfo(dtype).eps * 2


def test_inside_the_decoder(ltx):
    stages = {"stage_channels": (32,) * 5, "stage_depths": (1,) * 5, "upsample_channel_reductions": (1,) * 4}
    kernels = {"stage_kernels": ((1, 1, 1),) * 3 + ((1, 3, 3),), "stage5_kernel": (3, 3, 3)}
    decoder = ltx.LTX2VideoDiffusionDecoder3d(4, patch_size=1, head_dim=16, t_emb_dim=8, **stages, **kernels)
    latents = torch.randn(1, 4, 2, 1, 1)

    with mock.patch.object(
        ltx.LTX2VideoVaeRotaryPosEmbed3D, "forward", autospec=True, side_effect=ltx.LTX2VideoVaeRotaryPosEmbed3D.forward
    ) as theirs:
        results = []
        for switch, calls in ((disable, 10), (enable, 0), (disable, 10)):
            switch(decoder)
            theirs.reset_mock()
            with torch.no_grad():
                results.append(decoder(latents, torch.Generator().manual_seed(0)))
            assert theirs.call_count == calls
    assert results[0].isfinite().all()
    assert_all_same(results[1:], results[:1] * 2)
    with pytest.raises(ValueError, match="decoder is a Linear"):
        enable(decoder.conv_in)
