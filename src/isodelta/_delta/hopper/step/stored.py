"""Where a value head lives in a slot, and a chain's half of its state on the way in and out. `layout` has the form."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import BLOCK, cut, glue, narrow
from isodelta._delta.hopper.step import layout

CHUNK, ROUNDED = gl.constexpr(layout.CHUNK), gl.constexpr(layout.ROUNDED)


class Storage(NamedTuple):
    """One layer's, with the sizes and offsets of `history.Geometry`. Offsets and strides are in bytes."""

    pointer: Any
    slot_stride: Any
    head_stride: Any
    slot_count: Any
    stamp: Any
    group: Any
    max_drafts: Any
    rows: Any
    gate_width: Any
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
        block + (storage.gates_at + 4 * storage.gate_width * member * storage.rows),
        block + (storage.state_at + member * storage.state_bytes),
        block + storage.spare_at,
        block + 16 * member,
    )


@gluon.constexpr_function
def _chunk(first: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(4)) + "}"


@gluon.constexpr_function
def _whole_text(dtype: gl.dtype, store: bool) -> str:
    """PTX that moves an fp32 half. Its operands are the results, any state to store, the address and the half."""
    first, address, half = (8, "$72", "$80") if store else (0, "$64", "$72")

    def move(base: str, chunk: int, registers: list[str]) -> str:
        vector, place = "{" + ", ".join(registers) + "}", f"[{base} + {CHUNK.value * chunk}]"
        kind = f"v{len(registers)}.b32"
        return f"st.global.{kind} {place}, {vector};" if store else f"ld.global.cg.{kind} {vector}, {place};"

    high, low, split = [f"high{i}" for i in range(4)], [f"low{i}" for i in range(4)], dtype == gl.bfloat16
    lines = ["{ .reg .b32 top, carry<2>, high<4>, low<4>; .reg .b64 narrow, wide, bits;"]
    steps = {"narrow": 8 * CHUNK.value, "wide": 16 * CHUNK.value, "bits": 8}
    lines += [f"mad.wide.u32 {base}, {half}, {step}, {address};" for base, step in steps.items()]
    carries = move("bits", 2 * ROUNDED.value, ["carry0", "carry1"])
    if split:
        lines += ["mov.b32 carry0, 0; mov.b32 carry1, 0;" if store else carries]
    for j in range(8):
        x, carry = [f"${first + 8 * j + i}" for i in range(8)], f"carry{j // 4}"
        pairs = [(i, x[2 * i], x[2 * i + 1]) for i in range(4)]
        if store:
            lines += [f"cvt.rn.{'bf16' if split else 'f16'}x2.f32 high{i}, {b}, {a};" for i, a, b in pairs]
        if store or split:
            lines += [move("narrow", j, high)]
        if not split:
            lines += [move("wide", ROUNDED.value + 2 * j + i, x[4 * i : 4 * i + 4]) for i in range(2)]
        elif store:
            lines += [
                f"prmt.b32 low{i}, {a}, {b}, 0x5410; prmt.b32 top, {a}, {b}, 0x7632; "
                f"lop3.b32 top, top, high{i}, 0x10001, 0x28; mad.lo.s32 {carry}, {carry}, 2, top;"
                for i, a, b in pairs
            ]
            lines += [move("narrow", ROUNDED.value + j, low)]
        else:
            lines += [move("narrow", ROUNDED.value + j, low)]
            lines += [
                f"shr.u32 top, {carry}, {15 - 4 * (j % 4) - i}; and.b32 top, top, 0x10001; sub.s32 top, high{i}, top; "
                f"prmt.b32 {a}, low{i}, top, 0x5410; prmt.b32 {b}, low{i}, top, 0x7632;"
                for i, a, b in pairs
            ]
    return "\n".join([*lines, carries * (store and split), "}"])


@gluon.jit
def _own_part(state: gl.tensor) -> gl.tensor:
    """This thread's address, for each element of a strip."""
    return gl.broadcast(state + 16 * (ptx.thread_here() & 127), gl.zeros([64, 16], gl.int32, BLOCK))[0]


@gluon.jit
def load(state: gl.tensor, half: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = _whole_text(dtype, False)
    constraints: gl.constexpr = "=&r," * 64 + "l," * 8 + "r," * 7 + "r"
    operands = _own_part(state), gl.to_tensor(half)
    return glue(gl.inline_asm_elementwise(text, constraints, operands, (gl.float32,) * 8, False, 8))


@gluon.jit
def store(state: gl.tensor, half: gl.tensor, x: gl.tensor, dtype: gl.constexpr) -> None:
    constraints: gl.constexpr = "=r," * 8 + "r," * 64 + "l," * 8 + "r," * 7 + "r"
    operands = cut(x) + (_own_part(state), gl.to_tensor(half))
    gl.inline_asm_elementwise(_whole_text(dtype, True), constraints, operands, gl.int32, False, 8)


# A state that only drafts lead to is needed once, and only rounded. The slot must not take it, and shared memory has no
# room, so it goes to each thread's stack.


@gluon.jit
def declare_stack() -> None:
    ptx.do(".local .align 16 .b8 drafted[256];")


@gluon.constexpr_function
def _stack_text() -> str:
    stores = (f"st.local.v4.b32 [at + {16 * j}], {_chunk(8 + 4 * j)};" for j in range(8))
    return "\n".join(["{ .reg .b64 at; mov.u64 at, drafted; mad.wide.u32 at, $40, 128, at;", *stores, "}"])


@gluon.jit
def store_drafted(half: gl.tensor, x: gl.tensor, dtype: gl.constexpr) -> None:
    operands = cut(narrow(x, dtype)) + (gl.to_tensor(half),)
    constraints: gl.constexpr = "=r," * 8 + "r," * 39 + "r"
    gl.inline_asm_elementwise(_stack_text(), constraints, operands, gl.int32, False, 8)


@gluon.jit
def keep_folded(job: gl.tuple, base: gl.tensor, half: gl.tensor, x: gl.tensor, dtype: gl.constexpr) -> None:
    """The state after the tile at `base`. The slot's follows only as far as the tokens are committed."""
    if base == job.folded:
        store_drafted(half, x, dtype)
    else:
        for i in range(1 + (base + 64 == job.snapshot)):
            store(gl.where(i == 0, job.state, job.snapshot_state), half, x, dtype)


@gluon.constexpr_function
def _rounded_text(half: int) -> str:
    """Each line of a slot is read once, so it should be the first to leave L2."""
    chunks = {8 * half + j: _chunk(4 * j) for j in range(8)}
    load = "ld.global.L1::no_allocate.L2::cache_hint.v4.b32"
    lines = ["{ .reg .pred p; .reg .b64 once; setp.ne.s32 p, $40, 0; @p bra.uni stack;"]
    lines += ["createpolicy.fractional.L2::evict_first.b64 once;"]
    lines += [f"{load} {chunk}, [$32 + {CHUNK.value * j}], once;" for j, chunk in chunks.items()]
    lines += ["bra.uni done; stack:"]
    lines += [f"ld.local.v4.b32 {chunk}, [drafted + {16 * j}];" for j, chunk in chunks.items()]
    return "\n".join([*lines, "done: }"])


@gluon.jit
def load_half(state: gl.tensor, drafted: gl.tensor, half: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Rounded, from the slot or from the stack."""
    constraints: gl.constexpr = "=&r," * 32 + "l," * 8 + "r," * 7 + "r"
    operands = _own_part(state), drafted.to(gl.int32)
    return glue(gl.inline_asm_elementwise(_rounded_text(half), constraints, operands, (dtype.value,) * 8, False, 8))


@gluon.jit
def load_rounded(state: gl.tensor, drafted: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    return load_half(state, drafted, 0, dtype), load_half(state, drafted, 1, dtype)
