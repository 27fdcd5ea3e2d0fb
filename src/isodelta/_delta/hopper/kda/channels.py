"""Matrices of 64 tokens by 64 channels in which a lane holds two channels of its warp's 16 tokens.

Products along time then stay inside a thread. As with `fragments`, each warpgroup holds a matrix of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import load_block, own_block, recast, store_block, widen


@gluon.constexpr_function
def _layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([16, 2], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def tokens() -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, _layout(gl.num_warps())))


@gluon.jit
def channels() -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(0, _layout(gl.num_warps())))


@gluon.jit
def sibling(x: gl.tensor, level: gl.constexpr) -> gl.tensor:
    """Row i is row i ^ 2^level of x, for a level below 4. No data moves."""
    early, late = x.reshape([x.shape[0] // 2 >> level, 2, 1 << level, x.shape[1]]).permute([0, 2, 3, 1]).split()
    layout: gl.constexpr = x.type.layout
    return recast(gl.join(late, early).permute([0, 3, 1, 2]).reshape(x.shape), layout)


@gluon.jit
def _four_rows(at: gl.tensor) -> gl.tensor:
    """Each eight lanes name one row, so that `ldmatrix` and `stmatrix` move four at once."""
    lane, token = ptx.lane(), tokens()[:, None]
    at += 2048 * own_block() + 128 * (lane >> 3) + 16 * (lane & 7 ^ lane >> 3)
    return (at ^ 16 * (token & 4)) + 128 * (token & 12)


@gluon.jit
def load_narrow(at: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return load_block(_four_rows(at), gl.zeros([64, 64], dtype, _layout(gl.num_warps())), False)


@gluon.jit
def load(at: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return widen(load_narrow(at, dtype))


@gluon.jit
def store(at: gl.tensor, x: gl.tensor) -> None:
    store_block(_four_rows(at), x, False)


@gluon.jit
def load_vector(at: gl.tensor) -> gl.tensor:
    """A float for each token, stored in their order."""
    return ptx.load_shared_fours(at + 64 * own_block() + 4 * (tokens() & 12))[:, None]


@gluon.jit
def among_first(rows: gl.tensor) -> gl.tensor:
    return (tokens() & 15 < ptx.opaque_add(rows, -16 * own_block()))[:, None]


@gluon.jit
def _pointers(first: gl.tensor, stride: gl.tensor) -> gl.tuple:
    """To each pair of channels, and the token's place among its warp's."""
    token, _ = gl.broadcast((tokens() & 15)[:, None], channels()[None, :])
    return first + (16 * own_block() * stride + 2 * ptx.lane()) + token * stride, token


@gluon.jit
def store_global(first: gl.tensor, stride: gl.tensor, rows: gl.tensor, x: gl.tensor) -> None:
    ptx.store_pairs(_pointers(first, stride)[0], x, among_first(rows))


@gluon.jit
def load_global(first: gl.tensor, stride: gl.tensor, rows: gl.tensor) -> gl.tensor:
    """The first `rows` rows, which are dense and aligned, and zeros for the rest."""
    dtype: gl.constexpr = first.dtype.element_ty
    pointers, token = _pointers(first, stride)
    operands = pointers, token, rows - 16 * own_block()
    if dtype == gl.float32:
        text: gl.constexpr = """{ .reg .pred p; setp.lt.s32 p, $4, $6; mov.b32 $0, 0; mov.b32 $1, 0;
            @p ld.global.v2.f32 {$0, $1}, [$2]; }"""
        return gl.inline_asm_elementwise(text, "=&f,=&f,l,l,r,r,r,r", operands, gl.float32, False, 2)
    else:
        pair: gl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $3, $5; mov.b32 $0, 0; @p ld.global.b32 $0, [$1]; }"
        return gl.inline_asm_elementwise(pair, "=&r,l,l,r,r,r,r", operands, dtype.value, False, 2)
