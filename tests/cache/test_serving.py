"""What an engine does with a cache, each compared with the training forward."""

import copy
import itertools

import pytest
import torch
from cache.streams import HEADS, V_HEADS
from compare import assert_same_bits, relative_error
from delta.cases import TOLERANCE, needs_memory

import isodelta


@pytest.mark.parametrize("lengths", [[200], [37, 100, 63], [130] + [1] * 70], ids=["whole", "thirds", "steps"])
def test_any_cut_has_the_bits_of_one_call(model, lengths):
    x, cache = model.tokens(200), model.cache(1)
    model.assert_continues(torch.cat([model.dense(cache, [piece], [0])[0] for piece in x.split(lengths)]), x)
    model.assert_holds(cache, 0, x)


def test_one_mixed_batch(model):
    """A verify across a tile's end, padding, a prefill with a snapshot, an empty sequence and a decode."""
    cache, past, prompt, step, drafts = model.cache(5), *map(model.tokens, (62, 66, 1, 4))
    model.packed(cache, [past], [3])
    pieces = [drafts, torch.full_like(step, torch.nan), prompt, step[:0], step]
    outputs = model.packed(cache, pieces, [3, -1, 1, 3, 0], [3, 0, 0, 0, 0], ([0, 0, 64, 0, 0], [-1, -1, 2, -1, -1]))
    cache.commit(model.indices([3]), model.indices([2]), snapshot=(model.indices([64]), model.indices([4])))
    model.assert_continues(outputs[0], past, drafts)
    assert not outputs[1].any()
    model.assert_continues(outputs[2], prompt)
    model.assert_continues(outputs[4], step)
    model.assert_holds(cache, 2, prompt[:64])
    model.assert_holds(cache, 4, torch.cat((past, drafts[:2])))


@pytest.mark.parametrize("start", [0, 56, 60, 63, 64])
def test_any_prefix_of_drafts_stays_and_the_rest_leaves_no_trace(model, start):
    """Slot n keeps n drafts, and its others are NaN."""
    cache, past, drafts, following = model.cache(9), *map(model.tokens, (start, 8, 5))
    slots = list(range(9))
    model.packed(cache, [past] * 9, slots)
    spoilt = [torch.cat((drafts[:n], torch.full_like(drafts[n:], torch.nan))) for n in slots]
    for part in (slice(3), slice(3, 8)):
        model.dense(cache, [x[part] for x in spoilt], slots, drafts=part.stop - (part.start or 0))
    model.assert_holds(cache, 4, past)
    cache.commit(model.indices(slots), model.indices(slots))
    for n in slots:
        model.assert_holds(cache, n, torch.cat((past, drafts[:n])))
    for n, actual in enumerate(model.dense(cache, [following] * 9, slots, drafts=4)):
        model.assert_continues(actual, past, drafts[:n], following)


def test_decode_resumes_wherever_drafts_were_cut(model):
    """Slot n starts from n tokens, so drafts pass and fall back over the end of every block of 16."""
    slots, x, cache = list(range(64)), model.tokens(72), model.cache(64)
    whole = model.whole(x).outputs
    model.packed(cache, [x[:n] for n in slots], slots)
    for step in range(4):
        assert_same_bits(model.dense(cache, [x[n + step, None] for n in slots], slots)[:, 0], whole[step : step + 64])
        model.dense(cache, [model.tokens(2 * step + 1)] * 64, slots, drafts=2 * step + 1)
        cache.commit(model.indices(slots), model.indices([0] * 64))


def test_bits_do_not_depend_on_the_batch(model):
    x, cache = model.tokens(200), model.cache(65)
    pieces = [x if n == 40 else model.tokens(n * 7 % 130) for n in range(64)]
    model.assert_continues(model.packed(cache, pieces, list(range(64)))[40], x)
    step = model.tokens(1)
    model.assert_continues(model.dense(cache, [step] * 64, list(range(64)))[40], x, step)


def test_one_gate_formula_in_prefill_decode_and_verify(model):
    """sigmoid(0.3) lies between two bf16 values, and a weak decay remembers which was used."""
    length = 4096 if model.device.type == "cuda" else 256
    x, cache = model.tokens(length), model.cache(1)
    *_, g, beta = model.split(x[None])
    g.fill_(0), beta.fill_(0.3)
    model.gates.A_log.fill_(-6.54), model.gates.dt_bias.fill_(0)
    outputs = []
    for piece in x.split([length - 96] + [1, 5] * 16):
        outputs.append(model.dense(cache, [piece], [0], drafts=4 * (len(piece) == 5))[0])
        cache.commit(model.indices([0]), model.indices([4 * (len(piece) == 5)]))
    model.assert_continues(torch.cat(outputs), x)
    gates = isodelta.Gates(model.gates.A_log.cpu(), model.gates.dt_bias.cpu())
    _, exact = model.oracle(*model.split(x[None].cpu()), gates=gates, output_final_state=True)
    assert relative_error(cache.state(model.indices([0])), exact) < 2 * TOLERANCE[model.dtype]  # for weak decay


def test_padding_touches_no_slot(model):
    cache, x = model.cache(6), model.tokens(1)
    cache.storage[:, [1, 3, 4, 5]] = 0xFF  # NaN, in every dtype
    nan = torch.full_like(x, torch.nan)
    outputs = model.dense(cache, [nan, x, nan, x], [-1, 0, -1, 2])
    assert not outputs[::2].any() and (cache.storage[:, [1, 3, 4, 5]] == 0xFF).all()
    model.assert_continues(outputs[1], x)
    model.assert_holds(cache, 2, x)
    assert not cache.state(model.indices([-1])).any()


def test_rows_outside_the_sequences_are_zero(model):
    cache, x = model.cache(2), model.tokens(150)
    x[:3] = x[80:] = torch.nan
    none = model.indices([-1, -1])
    options = {"cu_seqlens": model.indices([3, 5, 80]), "drafts": none + 1, "snapshot": (none, none)}
    outputs = model.call(cache, x[None], model.indices([1, 0]), **options)[0]
    assert not outputs[:3].any() and not outputs[80:].any()
    model.assert_continues(outputs[5:80], x[5:80])


def test_empty_batches(model):
    cache, nobody, x = model.cache(1), model.indices([]), model.tokens(3)
    assert model.call(cache, x[None][:0], nobody).shape[:2] == (0, 3)
    assert model.dense(cache, [x[:0]], [0], drafts=2).shape[:2] == (1, 0)
    assert not model.call(
        cache, x[None], nobody, cu_seqlens=model.indices([0]), drafts=nobody, snapshot=(nobody,) * 2
    ).any()
    cache.commit(nobody, nobody), cache.reset(nobody), cache.copy(nobody, nobody)
    cache.load(nobody, cache.state(nobody), conv_state=cache.conv_state(nobody))
    assert not cache.storage.any()


@pytest.mark.parametrize("drafts", [0, 3])
def test_sliced_indices_and_gates_at_every_offset(model, drafts):
    past, x = model.tokens(61), torch.stack([model.tokens(1 + drafts) for _ in range(2)])
    q, k, v, g, beta = model.split(x)
    expected = torch.stack([model.whole(torch.cat((past, rows))).outputs[61:, : v[0, 0].numel()] for rows in x])
    for offset in range(9):
        cache = model.cache(3)
        model.dense(cache, [past] * 2, [2, 0])
        slots, *gates = (shifted(y, offset) for y in (model.indices([2, 0]), g, beta))
        assert_same_bits(cache.extend(q, k, v, *gates, slots, drafts=drafts, gates=model.gates).flatten(2), expected)


def shifted(x, offset):
    return x.new_empty(x.numel() + offset)[offset:].view(x.shape).copy_(x)


VIEWS = {
    "misaligned": lambda x: shifted(x, 1),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides_do_not_change_bits(model, view):
    cache, x, slots = model.cache(2), model.tokens(70), view(model.indices([1, 0]))
    outputs = []
    for rows in torch.stack((x, x)).split([69, 1], 1):
        tokens = [*map(view, model.split(rows))]
        out = view(torch.empty_like(tokens[2]))
        assert cache.extend(*tokens, slots, gates=model.gates, out=out) is out
        y = cache.conv(
            view(rows[..., : model.channels]), view(model.weight), view(model.bias), slots, activation="silu"
        )
        outputs.append(torch.cat((out.flatten(2), y), 2)[1])
    model.assert_continues(torch.cat(outputs), x)


def test_storage_with_gaps_is_updated_in_place(model):
    layers, slots, heads, size = shape = model.cache(3, layers=2).storage.shape
    memory = torch.full((slots, layers + 1, heads, size + 48), 7, dtype=torch.uint8, device=model.device)
    storage = memory[:, 1:, :, 16:-32].transpose(0, 1)
    cache, x = model.cache(3, layers=2, storage=storage), model.tokens(70)
    assert cache.storage.shape == shape
    cache.reset(model.indices([0, 1, 2]))
    assert not storage.any()
    model.packed(cache, [x], [2], snapshot=([64], [0]), layer=1)
    cache.copy(model.indices([2]), model.indices([1]))
    model.assert_holds(cache, 0, x[:64], layer=1)
    model.assert_holds(cache, 1, x, layer=1)
    assert not storage[0].any()
    storage.fill_(7)
    assert (memory == 7).all()


def test_key_heads_reshard_as_bytes(model):
    cache, past, x, slots = model.cache(1), model.tokens(70), model.tokens(2), model.indices([0])
    model.dense(cache, [past], [0], drafts=3)
    shard = model.cache(1, heads=1, storage=cache.storage[:, :, 1:].clone(), format=cache.format)
    whole = model.dense(cache, [x], [0])[0]
    tokens = [y[:, :, y.shape[2] // HEADS :] for y in model.split(x[None])]
    gates = isodelta.Gates(*(y[V_HEADS // HEADS :] for y in (model.gates.A_log, model.gates.dt_bias)))
    width, channels = V_HEADS * model.value_dim, torch.arange(model.channels, device=model.device)
    own = torch.cat([y.chunk(HEADS)[1] for y in channels.split([HEADS * model.key_dim] * 2 + [width])])
    assert_same_bits(shard.extend(*tokens, slots, gates=gates).flatten(2)[0], whole[:, width // HEADS : width])
    y = shard.conv(x[None, :, own], model.weight[own], model.bias[own], slots, activation="silu")
    assert_same_bits(y[0], whole[:, width + own])


def test_loaded_states_continue(any_model):
    model, slots = any_model, any_model.indices([-1, 1])
    first, second, x = model.cache(2), model.cache(2, layers=2, max_drafts=3), model.tokens(135)
    model.dense(first, [x[:64]], [1])
    model.dense(second, [x[:9]], [1], drafts=2, layer=1)
    second.load(slots, first.state(slots), layer=1, conv_state=first.conv_state(slots))
    assert second.lengths(slots, layer=1).tolist() == [0, 0] and not second.storage[0].any()
    model.assert_continues(model.dense(second, [x[64:]], [1], layer=1)[0], x[:64], x[64:])
    assert_same_bits(second.state(slots, layer=1)[1], model.whole(x).state)


def test_load_keeps_every_bit(any_model):
    """Random bits, and then ties of the rounding to bf16."""
    cache, slots = any_model.cache(2), any_model.indices([1, 0])
    bits = torch.randint(-(2**31), 2**31, cache.state(slots).shape, device=any_model.device).int()
    bits[1] = bits[1] & -(2**16) | 2**15
    state = bits.view(torch.float32).nan_to_num(0, 1, -1)
    cache.load(slots, state)
    assert_same_bits(cache.state(slots), state)
    assert not cache.conv_state(slots).any()


def test_load_takes_any_strides_and_dtype_and_leaves_nothing_of_the_old_bytes(model):
    clean, dirty, slots = model.cache(3), model.cache(3), model.indices([2, 0])
    dirty.storage.fill_(255)
    state, inputs = model.randn(2, V_HEADS, model.value_dim, model.key_dim).mT, model.randn(2, 3, model.channels).mT
    clean.load(slots, state.float().contiguous(), conv_state=inputs.float().contiguous())
    dirty.load(slots, state, conv_state=inputs)
    assert torch.equal(dirty.storage[:, slots], clean.storage[:, slots]) and (dirty.storage[:, 1] == 255).all()
    assert_same_bits(dirty.state(slots), state.float())
    assert_same_bits(dirty.conv_state(slots), inputs)


def test_many_histories_are_read_at_once(model):
    """Each has another length, so open rows begin and end everywhere in their ring. Some end in drafts."""
    lengths, cache = range(1, 270, 3), model.cache(90)
    x, slots = model.tokens(270), model.indices(list(range(90)))
    model.packed(cache, [x[: n + n % 2] for n in lengths], slots.tolist(), [n % 2 for n in lengths])
    wholes = [model.whole(x[:n]) for n in lengths]
    for _ in range(3):  # the last is replayed
        assert cache.lengths(slots).tolist() == list(lengths)
        assert_same_bits(cache.state(slots), torch.stack([whole.state for whole in wholes]))
        assert_same_bits(cache.conv_state(slots), torch.stack([whole.conv_state for whole in wholes]))


def test_without_normalisation(model):
    cache, x, options = model.cache(2), model.tokens(70), {"normalize_qk": False, "scale": 0.5}
    x[:, : model.channels] *= 0.5 * model.key_dim**-0.5
    model.dense(cache, [x], [1])
    outputs = [model.dense(cache, [piece], [0], **options)[0] for piece in x.split([66, 1, 3])]
    model.assert_continues(torch.cat(outputs), x, **options)
    states = torch.stack([model.whole(x, **options).state, model.whole(x).state])
    assert_same_bits(cache.state(model.indices([0, 1])), states)


def test_ready_gates_and_wide_indices_without_a_convolution(model):
    cache, slots = model.cache(1, conv_width=None), model.indices([0], torch.int64)
    q, k, v, g, beta = model.split(model.tokens(70)[None])
    tokens = q, k, v, -g.float().abs().masked_fill(g > 2, torch.inf), beta.float().sigmoid()
    outputs = [cache.extend(*(x[:, a:b] for x in tokens), slots) for a, b in itertools.pairwise([0, 63, 64, 65, 70])]
    o, state = model.forward(*tokens, output_final_state=True)
    assert_same_bits(torch.cat(outputs, 1), o)
    assert_same_bits(cache.state(slots), state)


@pytest.mark.parametrize(("width", "key_dim", "value_dim"), [(2, 5, 3), (8, 96, 136)])
def test_other_convolutions(device, width, key_dim, value_dim):
    cache = isodelta.StateCache(1, 3, 9, key_dim, value_dim, dtype=torch.float32, device=device, conv_width=width)
    x, slots = torch.randn(1, 50, 6 * key_dim + 9 * value_dim, device=device), torch.zeros(1, device=device).int()
    weight = torch.randn(x.shape[2], width, device=device)
    outputs = [cache.conv(piece, weight, None, slots, drafts=1) for piece in x.split([1, 2, 40, 1, 6], 1)]
    assert_same_bits(torch.cat(outputs, 1), isodelta.causal_conv1d(x, weight)[0])
    assert_same_bits(cache.conv_state(slots), x[:, -width:-1].mT)


@pytest.mark.parametrize("count", [2, 7, 2100])
def test_copy_reads_every_source_before_it_writes(device, count):
    cache = isodelta.StateCache(count, 2, 2, 3, 5, dtype=torch.float16, device=device, layers=2)
    cache.storage.random_(256)
    before, source = cache.storage.clone(), torch.arange(count, device=device).roll(1)
    cache.copy(source, torch.arange(count, device=device))
    assert_same_bits(cache.storage, before[:, source])


def test_a_deep_copy_is_independent(model):
    cache, x = model.cache(1, layers=2), model.tokens(5)
    model.dense(cache, [x[:3]], [0])
    other = copy.deepcopy(cache)
    model.assert_continues(model.dense(other, [x[3:]], [0])[0], x[:3], x[3:])
    model.assert_holds(other, 0, x)
    model.assert_holds(cache, 0, x[:3])


def test_the_size_is_known_beforehand(device):
    options = {"dtype": torch.bfloat16, "device": device, "layers": 3, "conv_width": 4}
    shape = isodelta.StateCache.storage_shape(10**9, 16, 32, 128, 128, **options)
    assert shape == (3, 10**9, *isodelta.StateCache(1, 16, 32, 128, 128, **options).storage.shape[2:])
    assert shape[2] * shape[3] <= 1.6 * 32 * 128 * 128 * 4


def test_slots_past_2_to_the_32_bytes(gpu_model):
    model, x = gpu_model, gpu_model.tokens(70)
    needs_memory(5)
    count = 2**32 // model.cache(1).storage.numel() + 3
    cache = model.cache(count)
    model.packed(cache, [x[:65]], [count - 1], [1], ([64], [count - 2]))
    cache.commit(model.indices([count - 1]), model.indices([1]))
    model.assert_continues(model.dense(cache, [x[65:66]], [count - 1])[0], x[:65], x[65:66])
    cache.copy(model.indices([count - 2]), model.indices([count - 1]))
    model.assert_holds(cache, count - 1, x[:64])
    cache.reset(model.indices([count - 1, count - 2]))
    assert not cache.storage.view(torch.int64).any()
