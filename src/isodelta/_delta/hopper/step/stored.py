"""Where a value head lives in a slot, and a chain's half of its state on the way in and out of the form that `layout` describes."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import BLOCK, cut, glue
from isodelta._delta.hopper.step import layout

CHUNK, ROUNDED = gl.constexpr(layout.CHUNK), gl.constexpr(layout.ROUNDED)


class Storage(NamedTuple):
    """One layer's, with the sizes and offsets of `history.Geometry`. All is in bytes."""

    pointer: Any
    slot_stride: Any
    head_stride: Any
    slot_count: Any
    stamp: Any
    group: Any
    rows: Any
    state_bytes: Any
    state_at: Any
    k_at: Any
    v_at: Any
    gates_at: Any
    spare_at: Any


class Home(NamedTuple):
    """The addresses of what one value head uses in a slot."""

    k: Any
    v: Any
    gates: Any
    state: Any
    ticket: Any
    cursor: Any


class Place(NamedTuple):
    """This thread's part of a state."""

    address: Any
    stride: Any  # between chunks


@gluon.jit
def key_head(storage: Storage, head: gl.tensor) -> gl.tensor:
    return (head.to(gl.uint32) // storage.group.to(gl.uint32)).to(gl.int32)


@gluon.jit
def home(storage: Storage, slot: gl.tensor, head: gl.tensor) -> Home:
    block = storage.pointer.to(gl.int64) + slot * storage.slot_stride + key_head(storage, head) * storage.head_stride
    member = head - key_head(storage, head) * storage.group
    return Home(
        block + storage.k_at,
        block + (storage.v_at + 256 * member * storage.rows),
        block + (storage.gates_at + 8 * member * storage.rows),
        block + (storage.state_at + member * storage.state_bytes),
        block + storage.spare_at,
        block + 16 * member,
    )


@gluon.jit
def in_slot(state: gl.tensor) -> Place:
    return Place(state + 16 * (ptx.thread_here() & 127), gl.to_tensor(CHUNK))


@gluon.jit
def declare_stack() -> None:
    """Room for a state that only drafts lead to. Shared memory has none, and the slot must not take it."""
    text: gl.constexpr = f".local .align 16 .b8 spare[{3 * ROUNDED * 16}];"
    ptx.do(text)


@gluon.jit
def on_stack() -> Place:
    return Place(gl.inline_asm_elementwise("cvta.local.u64 $0, spare;", "=l", [], gl.int64, False, 1), gl.to_tensor(16))


@gluon.constexpr_function
def _rounded_text(half: int) -> str:
    """Each line of a slot is read once, so it should be the first to leave L2."""
    chunks = {8 * half + j: "{" + ", ".join(f"${4 * j + i}" for i in range(4)) + "}" for j in range(8)}
    load = "ld.global.L1::no_allocate.L2::cache_hint.v4.b32"
    lines = ["{ .reg .pred p; .reg .b64 once; setp.eq.s32 p, $40, 16; @p bra.uni stack;"]
    lines += ["createpolicy.fractional.L2::evict_first.b64 once;"]
    lines += [f"{load} {chunk}, [$32 + {CHUNK.value * j}], once;" for j, chunk in chunks.items()]
    lines += ["bra.uni done; stack:", *(f"ld.v4.b32 {chunk}, [$32 + {16 * j}];" for j, chunk in chunks.items())]
    return "\n".join([*lines, "done: }"])


@gluon.constexpr_function
def _moving_text(dtype: gl.dtype, store: bool) -> str:
    """PTX that moves a half. Its operands are the results, the state if it is stored, and then the place and the half."""
    first, rest = (8, 72) if store else (0, 64)
    address, stride, half = (f"${rest + 8 * i}" for i in range(3))

    def move(chunk: int, per_half: int, registers: list[str], within: str = "0") -> str:
        vector = "{" + ", ".join(registers) + "}"
        return (
            f"mad.lo.s32 i, {half}, {per_half}, {chunk}; mad.lo.s32 i, i, {stride}, {within}; mad.wide.s32 at, i, 1, {address}; "
            + (f"st.v{len(registers)}.b32 [at], {vector};" if store else f"ld.cg.v{len(registers)}.b32 {vector}, [at];")
        )

    high, low = ([f"{name}{i}" for i in range(4)] for name in ("high", "low"))
    lines = [f"{{ .reg .b32 i, top, eight, carry<2>, high<4>, low<4>; .reg .b64 at; shl.b32 eight, {half}, 3;"]
    carries = move(2 * ROUNDED.value, 0, ["carry0", "carry1"], "eight")
    if dtype == gl.bfloat16:
        lines += ["mov.b32 carry0, 0; mov.b32 carry1, 0;" if store else carries]
    for j in range(8):
        x = [f"${first + 8 * j + i}" for i in range(8)]
        pairs, carry = list(enumerate(zip(x[::2], x[1::2], strict=True))), f"carry{j // 4}"
        if store:
            lines += [
                f"cvt.rn.{'bf16' if dtype == gl.bfloat16 else 'f16'}x2.f32 high{i}, {b}, {a};" for i, (a, b) in pairs
            ]
        if store or dtype == gl.bfloat16:
            lines += [move(j, 8, high)]
        if dtype == gl.float16:
            lines += [move(ROUNDED.value + 2 * j + i, 16, x[4 * i : 4 * i + 4]) for i in range(2)]
        elif store:
            lines += [
                f"prmt.b32 low{i}, {a}, {b}, 0x5410; prmt.b32 top, {a}, {b}, 0x7632; "
                f"lop3.b32 top, top, high{i}, 0x10001, 0x28; mad.lo.s32 {carry}, {carry}, 2, top;"
                for i, (a, b) in pairs
            ]
            lines += [move(ROUNDED.value + j, 8, low)]
        else:
            lines += [move(ROUNDED.value + j, 8, low)]
            lines += [
                f"shr.u32 top, {carry}, {15 - 4 * (j % 4) - i}; and.b32 top, top, 0x10001; sub.s32 top, high{i}, top; "
                f"prmt.b32 {a}, low{i}, top, 0x5410; prmt.b32 {b}, low{i}, top, 0x7632;"
                for i, (a, b) in pairs
            ]
    return "\n".join([*lines, carries * (store and dtype == gl.bfloat16), "}"])


@gluon.jit
def _everywhere(x: gl.tensor) -> gl.tensor:
    return gl.broadcast(x, gl.zeros([64, 16], gl.int32, BLOCK))[0]


@gluon.jit
def load_rounded(place: Place, half: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    operands = _everywhere(place.address), place.stride
    constraints: gl.constexpr = "=&r," * 32 + "l," * 8 + "r," * 7 + "r"
    return glue(gl.inline_asm_elementwise(_rounded_text(half), constraints, operands, (dtype.value,) * 8, False, 8))


@gluon.jit
def load(place: Place, half: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    operands = _everywhere(place.address), place.stride, gl.to_tensor(half)
    constraints: gl.constexpr = "=&r," * 64 + "l," * 8 + "r," * 15 + "r"
    return glue(
        gl.inline_asm_elementwise(_moving_text(dtype, False), constraints, operands, (gl.float32,) * 8, False, 8)
    )


@gluon.jit
def store(place: Place, half: gl.tensor, state: gl.tensor, dtype: gl.constexpr) -> None:
    operands = cut(state) + (place.address, place.stride, gl.to_tensor(half))
    constraints: gl.constexpr = "=r," * 8 + "r," * 64 + "l," * 8 + "r," * 15 + "r"
    gl.inline_asm_elementwise(_moving_text(dtype, True), constraints, operands, gl.int32, False, 8)
