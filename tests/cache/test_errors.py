"""Wrong shapes, dtypes, devices and options are refused by name, with nothing modified."""

import pytest
import torch

from isodelta import StateCache

SIZES = {"num_slots": 3, "heads": 2, "v_heads": 4, "key_dim": 8, "value_dim": 6}
SIZES |= {"dtype": torch.float32, "device": "cpu", "layers": 2, "conv_width": 4}
SHAPE = StateCache(**SIZES).storage.shape


def memory(*shape, dtype=torch.uint8, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def floats(*shape, dtype=torch.float32):
    return memory(*shape, dtype=dtype)


WRONG_CACHES = [
    *[(name, value) for name in ("num_slots", "heads", "key_dim", "layers", "max_drafts") for value in (-1, 1.0, True)],
    *[("v_heads", 3), ("key_dim", 257), ("value_dim", 513), ("conv_width", 1), ("conv_width", 9), ("max_drafts", 33)],
    *[("dtype", torch.float64), ("device", None), ("device", "mps"), ("rule", "gla"), ("format", 1), ("format", "x")],
    ("device", "gpu"),
    ("v_heads", 2**21),
    ("format", StateCache(**SIZES | {"dtype": torch.bfloat16}).format),
    ("storage", memory(*SHAPE[:3], SHAPE[3] - 128)),
    ("storage", memory(*SHAPE[1:])),
    ("storage", memory(*SHAPE, dtype=torch.int8)),
    ("storage", memory(*SHAPE, device="meta")),
    ("storage", memory(*SHAPE[:3], SHAPE[3] + 16)[..., 8:-8]),
    ("storage", memory(*SHAPE[:3], SHAPE[3] + 8)[..., :-8]),
    ("storage", memory(*SHAPE[:3], SHAPE[3] * 2)[..., ::2]),
    ("storage", memory(*SHAPE[1:]).expand(SHAPE)),
]


@pytest.mark.parametrize(("name", "value"), WRONG_CACHES, ids=lambda x: x if isinstance(x, str) else "")
def test_a_cache_is_refused(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} (is|has) .*must"):
        StateCache(**SIZES | {name: value})


def test_a_wrong_format_says_what_differs():
    with pytest.raises(ValueError, match=r"differs in max_drafts\."):
        StateCache(**SIZES, format=StateCache(**SIZES, max_drafts=4).format)


SLOTS = torch.tensor([0, 1])
VALID = {
    "extend": {"q": floats(2, 3, 2, 8), "k": floats(2, 3, 2, 8), "v": floats(2, 3, 4, 6)}
    | {"g": floats(2, 3, 4), "beta": floats(2, 3, 4), "slots": SLOTS},
    "conv": {"x": floats(2, 3, 56), "weight": floats(56, 4), "bias": None, "slots": SLOTS},
    "commit": {"slots": SLOTS, "counts": SLOTS * 0},
    "reset": {"slots": SLOTS},
    "copy": {"source": SLOTS, "target": SLOTS},
    "state": {"slots": SLOTS},
    "load": {"slots": SLOTS, "state": floats(2, 4, 8, 6)},
}
REQUESTS = [
    *[("slots", x) for x in (SLOTS[:1], SLOTS[None], SLOTS.float(), [0, 1], SLOTS.to("meta"))],
    *[("layer", x) for x in (2, -1, None)],
    *[("drafts", x) for x in (-1, 4, 9, 1.0, SLOTS[:1], SLOTS.bool())],
    *[("snapshot", x) for x in (SLOTS, (SLOTS,), (SLOTS, SLOTS[:1]), (64, SLOTS))],
]
WRONG_CALLS = [
    *[(method, *wrong) for method in ("extend", "conv") for wrong in REQUESTS],
    *[("extend", "q", x) for x in (None, floats(2, 3, 2, 8, dtype=torch.bfloat16), floats(6, 2, 8))],
    *[("extend", "v", x) for x in (floats(2, 3, 4, 7), floats(2, 2, 4, 6))],
    *[("extend", "out", x) for x in (floats(2, 3, 4, 7), floats(2, 3, 4, 6).half(), floats(6).expand(2, 3, 4, 6))],
    *[("extend", "g", floats(2, 3, 4, 8)), ("extend", "normalize_qk", 1), ("extend", "scale", "1")],
    *[("extend", "gates", (floats(4), floats(4))), ("conv", "x", floats(2, 3, 55)), ("conv", "weight", floats(56, 3))],
    *[("conv", "x", floats(2, 3, 56).half()), ("conv", "bias", floats(55)), ("conv", "activation", "relu")],
    *[("commit", "counts", 1), ("commit", "counts", SLOTS[:1]), ("commit", "snapshot", SLOTS), ("reset", "slots", 0)],
    *[("copy", "target", SLOTS[:1]), ("copy", "source", SLOTS.float()), ("state", "layer", 2)],
    *[("load", "state", floats(2, 4, 6, 8)), ("load", "conv_state", floats(2, 56, 4))],
]


@pytest.mark.parametrize(("method", "name", "value"), WRONG_CALLS, ids=lambda x: x if isinstance(x, str) else "")
def test_a_call_is_refused(method, name, value):
    cache = StateCache(**SIZES)
    with pytest.raises((TypeError, ValueError), match=f"^{name}.* (is|has) .*must"):
        getattr(cache, method)(**VALID[method] | {name: value})
    assert not cache.storage.any()


@pytest.mark.parametrize("method", VALID)
def test_unknown_keywords_raise(method):
    call = getattr(StateCache(**SIZES), method)
    call(**VALID[method])
    with pytest.raises(TypeError, match="initial_state"):
        call(**VALID[method], initial_state=None)


def test_heads_must_be_the_caches():
    with pytest.raises(ValueError, match=r"q has shape \[2, 3, 2, 8\]; .* \[2, 3, 4, 8\]"):
        StateCache(**SIZES | {"heads": 4}).extend(**VALID["extend"])


def test_autocast_is_named_where_it_changed_the_dtype():
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(TypeError, match=r"^q under autocast has dtype"):
        StateCache(**SIZES).extend(**VALID["extend"])


def test_a_convolution_needs_its_width():
    with pytest.raises(ValueError, match="conv_width"):
        StateCache(**SIZES | {"conv_width": None}).conv(**VALID["conv"])
