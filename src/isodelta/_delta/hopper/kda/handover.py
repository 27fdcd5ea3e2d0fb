"""A warp's 16 x 16 blocks in global memory, in the order of registers. Each lane names the place of its 16 bytes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper.fragments import BLOCK


@gluon.jit
def store_fragment(address: gl.tensor, x: gl.tensor) -> None:
    text: gl.constexpr = "st.global.v4.b32 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(text, "=r,=r,=r,=r" + ",r" * 4 + ",l" * 8, [x, address], x.dtype, False, 8)


@gluon.constexpr_function
def _loading_text(offset: int, conditional: bool) -> str:
    """Each line is read once, so it should be the first to leave L2."""
    unless = "setp.ne.b32 p, $12, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; @p" * conditional
    return f"""{{ .reg .pred p; .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;
        {unless} ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {{$0, $1, $2, $3}}, [$4 + {offset}], once; }}"""


@gluon.jit
def load_fragment(address: gl.tensor, offset: gl.constexpr, wanted: gl.tensor | None, dtype: gl.constexpr) -> gl.tensor:
    """Zero if not wanted."""
    operands = address, gl.zeros([64, 16], gl.int32, BLOCK) + (0 if wanted is None else wanted.to(gl.int32))
    constraints: gl.constexpr = "=&r," * 4 + "l," * 8 + "r," * 7 + "r"
    text: gl.constexpr = _loading_text(offset, wanted is not None)
    return gl.inline_asm_elementwise(text, constraints, operands, dtype.value, False, 8)
