"""The forms of `wgmma` that only the backward needs. They start and finish like those of `mma`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import mma, ptx
from isodelta._delta.hopper.fragments import BLOCK, MATRIX, cut, glue
from isodelta._delta.hopper.mma import descriptor, registers

HALF = gl.constexpr(2 * MATRIX)  # bytes from a chunk's first 64 channels to its others

# What a product sums over, in an operand that lies in shared memory.
CHANNELS = gl.constexpr(0)  # the columns of a tile, within a chunk
TOKENS = gl.constexpr(1)  # its rows
VALUES = gl.constexpr(2)  # the rows of a state that `store_state` wrote

TRIANGLE = gl.constexpr(10 * 512)  # bytes in the 16 x 16 blocks of one


@gluon.constexpr_function
def _types(dtype: gl.dtype) -> str:
    return "bf16.bf16" if dtype == gl.bfloat16 else "f16.f16"


@gluon.constexpr_function
def _shared_group(dtype: gl.dtype, a_form: int, b_form: int, depth: int, width: int, accumulate: bool) -> str:
    def step(form: int, j: int) -> int:
        return (
            descriptor(j // 4 * HALF.value + j % 4 * 32, 0, 1024, True),
            descriptor(2048 * j, HALF.value, 1024, True),
            descriptor(4096 * j, 128, 256, False),
        )[form]

    def describe(name: str, address: int, rest: int) -> str:
        """In halves, since newer ptxas fills the uniform registers with the constants of 64-bit sums."""
        return f"add.s32 low, ${address}, {rest % 2**32}; mov.b64 {name}, {{low, {rest >> 32}}};"

    first = 8 * width * (1 + accumulate)
    lines = ["{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"]
    for j in range(depth):
        lines += [
            describe("a", first, step(a_form, j)),
            describe("b", first + 8, step(b_form, j)),
            f"wgmma.mma_async.sync.aligned.m64n{16 * width}k16.f32.{_types(dtype)} {registers(0, 8 * width)}, a, b, "
            f"{int(accumulate or j > 0)}, 1, 1, {int(a_form > 0)}, {int(b_form > 0)};",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.constexpr_function
def _constraints(width: int, accumulate: bool, others: int) -> str:
    return ",".join(["=f"] * 8 * width + [str(i) for i in range(8 * width * accumulate)] + ["r"] * others)


@gluon.jit
def _start(
    a: gl.tensor,
    a_form: gl.constexpr,
    b: gl.tensor,
    b_form: gl.constexpr,
    c: gl.tensor | None,
    depth: gl.constexpr,
    width: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    addresses = a + gl.zeros([64, 16], gl.int32, BLOCK), b
    operands = addresses if c is None else cut(c) + addresses
    text: gl.constexpr = _shared_group(dtype, a_form, b_form, depth, width, c is not None)
    constraints: gl.constexpr = _constraints(width, c is not None, 16)
    return glue(gl.inline_asm_elementwise(text, constraints, operands, (gl.float32,) * width, False, 8))


@gluon.jit
def between_tiles(a: gl.tensor, b: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """a b^T."""
    return _start(a, CHANNELS, b, CHANNELS, None, 8, 4, dtype)


@gluon.jit
def through_state(a: gl.tensor, state: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """a S, for a tile of values and S of V x K."""
    return _start(a, CHANNELS, state, VALUES, None, 8, 8, dtype)


@gluon.jit
def mix(block: gl.tensor, tile: gl.tensor, c: gl.tensor, dtype: gl.constexpr, TRANSPOSE: gl.constexpr) -> gl.tensor:
    """block tile + c, for a block of 64 x 64 or its transpose."""
    return _start(block, TOKENS if TRANSPOSE else CHANNELS, tile, TOKENS, c, 4, 8, dtype)


@gluon.jit
def store_state(pointer: gl.tensor, wanted: gl.tensor, s: gl.tensor) -> None:
    """64 rows of a 16-bit state, to global memory. A warp's register is one of the 8 x 8 blocks that `wgmma` reads."""
    thread = ptx.thread_here()
    pointer += 64 * (thread & 96) + 2 * (thread & 31)
    text: gl.constexpr = """{ .reg .pred p; setp.ne.b32 p, $16, 0;
        @p st.global.b32 [$8], $4; @p st.global.b32 [$8 + 128], $5;
        @p st.global.b32 [$8 + 256], $6; @p st.global.b32 [$8 + 384], $7; }"""
    strips = cut(s)
    for j in gl.static_range(8):
        operands = strips[j], (pointer + 256 * j).to(gl.int64), wanted.to(gl.int32)
        gl.inline_asm_elementwise(text, "=r,=r,=r,=r,r,r,r,r" + ",l" * 8 + ",r" * 8, operands, s.dtype, False, 8)


@gluon.constexpr_function
def _triangles_group(dtype: gl.dtype) -> str:
    # Each instruction is (first strip of the sums, strips of the sums, row and column of the first block).
    steps = (0, 2, 3, 0), (2, 2, 3, 2), (0, 2, 2, 0), (4, 1, 0, 0), (0, 2, 1, 0), (5, 1, 2, 2)
    lines, begun = ["{ .reg .b64 base, b; cvt.u64.u32 base, $80; wgmma.fence.sync.aligned;"], set()
    for n in range(2):
        for first, strips, i, j in steps:
            lines += [
                f"add.s64 b, base, {descriptor(TRIANGLE.value * n + 256 * i * (i + 1) + 512 * j, 128, 256, False)};",
                f"wgmma.mma_async.sync.aligned.m64n{16 * strips}k16.f32.{_types(dtype)} "
                f"{registers(8 * first, 8 * strips)}, {registers(48 + 16 * n + 4 * i, 4)}, "
                f"b, {int(first in begun)}, 1, 1, 0;",
            ]
            begun.add(first)
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.jit
def with_triangles(a: gl.tensor, b: gl.tensor, triangles: gl.tensor) -> gl.tuple:
    """a m + b n, for two triangles that `stacked.store_transposed` put one after the other.

    Instructions of different widths may not share their sums, so the blocks without a neighbour have their own.
    """
    operands = cut(a) + cut(b) + (triangles,)
    return gl.inline_asm_elementwise(
        _triangles_group(a.dtype), _constraints(6, False, 40), operands, (gl.float32,) * 6, False, 8
    )


@gluon.jit
def finish_triangles(strips: gl.tuple) -> gl.tensor:
    first, second, third, fourth = cut(mma.finish(glue(strips[:4]), 0))
    return glue((first + ptx.settled(strips[4]), second, third + ptx.settled(strips[5]), fourth))
