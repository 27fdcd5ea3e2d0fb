"""Faults in tensors' values: checked they raise, and unchecked they give NaN. Neither way do they damage a slot."""

import itertools

import pytest
import torch
from cache.streams import Model
from compare import assert_same_bits

# Slot 0 holds 60 tokens and 6 drafts, and slot 1 the same. The first request is sound, and the second is at fault.
REQUESTS = {
    "slot past the end": ({"slot": 4}, r"slots\[1\] is 4"),
    "slot far past the end": ({"slot": 2**31 - 1}, r"slots\[1\] is 2147483647"),
    "negative drafts": ({"drafts": -1}, "drafts is -1"),
    "more drafts than tokens": ({"drafts": 4}, "drafts is 4"),
    "too many drafts": ({"length": 12, "drafts": 9}, "9 pending"),
    "too many with those pending": ({"drafts": 3}, "9 pending"),
    "snapshot inside a tile": ({"position": 65, "target": 2}, r"positions\[1\] is 65"),
    "snapshot not reached": ({"position": 128, "target": 2}, r"positions\[1\] is 128"),
    "snapshot long passed": ({"position": 0, "target": 2}, r"positions\[1\] is 0"),
    "snapshot among drafts": ({"length": 2, "drafts": 2, "position": 64, "target": 2}, "commits no token"),
    "target past the end": ({"position": 64, "target": 4}, r"targets\[1\] is 4"),
    "target is the slot": ({"position": 64, "target": 1}, "repeat slot 1"),
    "foreign bytes": ({"slot": 3}, "no history of this format in slot 3"),
}


def filled(model):
    cache, past = model.cache(4), model.tokens(66)
    model.packed(cache, [past, past], [0, 1], [6, 6])
    cache.storage[:, 3].random_(256)
    return cache, past, cache.storage.clone()


def request(model, cache, x, slot=1, length=3, drafts=0, position=0, target=-1):
    return model.packed(cache, [x, model.tokens(length)], [0, slot], [0, drafts], ([0, position], [-1, target]))


@pytest.mark.parametrize(("fault", "message"), REQUESTS.values(), ids=REQUESTS)
def test_checked_requests_raise_and_change_nothing(model, checking, fault, message):
    cache, _, before = filled(model)
    with pytest.raises(ValueError, match=message):
        request(model, cache, model.tokens(2), **fault)
    assert_same_bits(cache.storage, before)


@pytest.mark.parametrize("fault", [fault for fault, _ in REQUESTS.values()], ids=REQUESTS)
def test_unchecked_requests_give_nan_and_damage_no_slot(gpu_model, fault):
    (cache, past, before), x = filled(gpu_model), gpu_model.tokens(2)
    sound, faulty = request(gpu_model, cache, x, **fault)
    gpu_model.assert_continues(sound, past, x)
    assert faulty.isnan().all()
    assert_same_bits(cache.storage[:, 1:], before[:, 1:])


@pytest.mark.parametrize(("slot", "length"), [(3, 1), (3, 80), (4, 1), (4, 80), (2**32 + 1, 1)])
def test_unchecked_slots_in_a_dense_batch(gpu_model, slot, length):
    (cache, past, before), x = filled(gpu_model), gpu_model.tokens(length)
    slots = gpu_model.indices([slot, 0], torch.int64 if slot > 2**31 else torch.int32)
    faulty, sound = gpu_model.call(cache, torch.stack((x, x)), slots)
    gpu_model.assert_continues(sound, past, x)
    assert faulty.isnan().all() and cache.state(slots)[0].isnan().all() and cache.conv_state(slots)[0].isnan().all()
    assert cache.lengths(slots).tolist() == [-1, 66 + length]
    assert_same_bits(cache.storage[:, 1:], before[:, 1:])


@pytest.mark.parametrize("offsets", [[0, 5, 3, 90], [0, 5, 91, 90], [0, 5, -1, 9]], ids=str)
def test_unchecked_offsets_end_the_batch(gpu_model, offsets):
    model, (cache, past, before), x = gpu_model, filled(gpu_model), gpu_model.tokens(90)
    none = model.indices([-1] * 3)
    options = {"cu_seqlens": model.indices(offsets), "drafts": none + 1, "snapshot": (none, none)}
    outputs = model.call(cache, x[None], model.indices([0, 1, 2]), **options)[0]
    model.assert_continues(outputs[:5], past, x[:5])
    assert outputs[5:].isnan().all()
    assert_same_bits(cache.storage[:, 1:], before[:, 1:])


def test_unchecked_heads_that_disagree_give_no_state(gpu_model):
    cache, slots = gpu_model.cache(2), gpu_model.indices([0, 1])
    gpu_model.packed(cache, [gpu_model.tokens(3), gpu_model.tokens(4)], [0, 1])
    cache.storage[0, 0, 1] = cache.storage[0, 1, 1]
    assert cache.lengths(slots).tolist() == [-1, 4]
    for faulty, sound in (cache.state(slots), cache.conv_state(slots)):
        assert faulty.isnan().all() and sound.isfinite().all()


def test_unchecked_repeated_slot_harms_only_itself(gpu_model):
    (cache, past, before), x = filled(gpu_model), gpu_model.tokens(3)
    outputs = gpu_model.packed(cache, [gpu_model.tokens(70), x, x], [1, 0, 1])
    gpu_model.assert_continues(outputs[1], past, x)
    assert_same_bits(cache.storage[:, 2:], before[:, 2:])


def test_unchecked_bad_counts_leave_their_slots(gpu_model):
    model, cache = gpu_model, gpu_model.cache(5)
    model.dense(cache, [model.tokens(4)], [0], drafts=4)
    cache.copy(model.indices([0, 0, 0, 0, 5, 1]), model.indices([1, 2, 3, 4, 0, 5]))
    before, slots = cache.storage.clone(), model.indices([0, 1, 2, 3, 4, 5])
    cache.commit(slots, model.indices([0, 1, 4, 5, -1, 1]))
    assert cache.lengths(slots).tolist() == [0, 1, 4, 0, 0, -1]
    cache.commit(slots[3:4], slots[1:2], snapshot=(model.indices([64]), slots[4:5]))
    cache.reset(slots[5:])
    cache.load(slots[5:], torch.ones(1, cache.v_heads, cache.key_dim, cache.value_dim, device=model.device))
    assert_same_bits(cache.storage[:, 3:], before[:, 3:])


@pytest.mark.parametrize("loaded", [False, True])
def test_commit_passes_over_a_convolution_and_a_layer_that_are_not_in_use(model, monkeypatch, loaded):
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    cache, x, slot, target = model.cache(2, layers=3), model.tokens(67), model.indices([0]), model.indices([1])
    model.dense(cache, [x[:5]], [1], layer=0)
    if loaded:
        cache.load(slot, cache.state(slot), layer=1)
    for layer in (1, 2):
        cache.extend(*model.split(x[None]), slot, layer=layer, drafts=5, gates=model.gates)
    cache.commit(slot, model.indices([3]), snapshot=(model.indices([64]), target))
    assert [cache.lengths(model.indices([0, 1]), layer=i).tolist() for i in range(3)] == [[0, 0], [65, 64], [65, 64]]
    for layer, (slots, length) in itertools.product((1, 2), ((slot, 65), (target, 64))):
        step = model.tokens(1)
        o = cache.extend(*model.split(step[None]), slots, layer=layer, gates=model.gates).flatten()
        assert_same_bits(o, model.whole(torch.cat((x[:length], step))).outputs[-1, : len(o)])
        assert not cache.conv_state(slots, layer=layer).any()


@pytest.mark.parametrize("conv", [False, True])
def test_what_missed_the_drafts_is_spoilt_by_their_commit(gpu_model, monkeypatch, conv):
    """Layer 1's rule or convolution has the first tokens only. Nothing else is harmed."""
    model, cache, x = gpu_model, gpu_model.cache(2, layers=2), gpu_model.tokens(67)
    slot, commit = model.indices([0]), {"counts": model.indices([3]), "snapshot": tuple(model.indices([[64], [1]]))}
    for layer in range(2):
        model.dense(cache, [x[:62]], [0], layer=layer)
    model.dense(cache, [x[62:]], [0], drafts=5)
    if conv:
        cache.extend(*model.split(x[None, 62:]), slot, layer=1, drafts=5, gates=model.gates)
    else:
        cache.conv(x[None, 62:, : model.channels], model.weight, model.bias, slot, layer=1, drafts=5, activation="silu")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="0 drafts .* in layer 1" + "'s conv" * conv):
        patch.setenv("ISODELTA_CHECK", "1")
        cache.commit(slot, **commit)
    cache.commit(slot, **commit)
    for n, length in enumerate((65, 64)):
        step, width = model.tokens(1), cache.v_heads * cache.value_dim
        model.assert_continues(model.dense(cache, [step], [n])[0], x[:length], step)
        actual = model.dense(cache, [step], [n], layer=1)[0, 0].tensor_split([width])
        expected = model.whole(torch.cat((x[:length], step))).outputs[-1].tensor_split([width])
        assert actual[conv].isnan().all()
        assert_same_bits(actual[not conv], expected[not conv])


def test_unchecked_change_of_normalisation(gpu_model):
    (cache, _, before), tokens = filled(gpu_model), gpu_model.split(gpu_model.tokens(1)[None])
    assert cache.extend(*tokens, gpu_model.indices([0]), gates=gpu_model.gates, normalize_qk=False).isnan().all()
    assert_same_bits(cache.storage, before)


CALLS = {
    r"counts\[1\] is 7; .* the 6 drafts": lambda cache, i, x: cache.commit(i([0, 1]), i([1, 7])),
    r"counts\[0\] is -1": lambda cache, i, x: cache.commit(i([0]), i([-1])),
    r"slots\[1\] repeats slot 0": lambda cache, i, x: cache.commit(i([0, 0]), i([1, 1])),
    r"positions\[0\] is 64": lambda cache, i, x: cache.commit(i([0]), i([3]), snapshot=(i([64]), i([2]))),
    r"targets\[1\] repeats": lambda cache, i, x: cache.commit(i([0, 1]), i([4, 4]), snapshot=(i([64, 64]), i([2, 2]))),
    r"slots\[1\] is 4": lambda cache, i, x: cache.reset(i([0, 4])),
    r"source\[1\] is 4": lambda cache, i, x: cache.copy(i([0, 4]), i([1, 2])),
    r"target\[1\] repeats slot 2": lambda cache, i, x: cache.copy(i([0, 1]), i([2, 2])),
    r"slots\[0\] is 9": lambda cache, i, x: cache.state(i([9])),
    "no history of this format": lambda cache, i, x: cache.conv_state(i([3])),
    r"slots\[1\] repeats slot 1": lambda cache, i, x: cache.load(i([1, 1]), cache.state(i([0, 0]))),
    r"slots\[1\] repeats slot 2": lambda cache, i, x: cache.extend(*x, i([2, 2]), cu_seqlens=i([0, 1, 2])),
    r"cu_seqlens\[1\] is 3": lambda cache, i, x: cache.extend(*x, i([0]), cu_seqlens=i([0, 3])),
    "normalize_qk is False": lambda cache, i, x: cache.extend(*x, i([0]), normalize_qk=False),
    "it is a log decay": lambda cache, i, x: cache.extend(*x[:3], x[3].abs(), x[4].abs(), i([0])),
}


@pytest.mark.parametrize("message", CALLS)
def test_checked_calls_raise_and_change_nothing(model, checking, message):
    cache, _, before = filled(model)
    with pytest.raises(ValueError, match=message):
        CALLS[message](cache, model.indices, model.split(model.tokens(2)[None]))
    assert_same_bits(cache.storage, before)


def test_blocks_of_another_format_of_equal_size_are_noticed(device, checking):
    half, brain = (Model(device, dtype, 96, 192) for dtype in (torch.float16, torch.bfloat16))
    cache = brain.cache(1)
    brain.dense(cache, [brain.tokens(1)], [0])
    with pytest.raises(ValueError, match="no history of this format"):
        half.dense(half.cache(1, storage=cache.storage), [half.tokens(1)], [0])
