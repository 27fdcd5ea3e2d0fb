"""Values that pass through shared memory, moved by the copy engine of NVIDIA's GPUs from Hopper on.

Rows of odd width start anywhere, so Triton moves them two bytes at a time. Here a stretch of values moves as the
aligned vectors that hold it. Its place in shared memory has the same skew, and threads address its values one by one.
Triton has no words for any of this, so it is PTX on tensors of one value for each thread.

A buffer is an address that 16 divides. One warp calls `fetch` or `send`, with its lanes' numbers.
"""

import triton
import triton.language as tl

# Every lane arrives, since any may have written one of a stretch's ends.
_FETCH = tl.constexpr("""{ .reg .pred p; .reg .b32 lane, size; elect.sync lane|p, -1; selp.b32 size, $4, 0, p;
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], size; setp.gt.and.s32 p, $4, 0, p;
    @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$3], $4, [$1]; }""")
_SEND = tl.constexpr("""{ .reg .pred p; .reg .b32 lane; elect.sync lane|p, -1; setp.gt.and.s32 p, $3, 0, p;
    @p cp.async.bulk.global.shared::cta.bulk_group [$1], [$2], $3; cp.async.bulk.commit_group; }""")


@triton.jit
def _ptx(CODE: tl.constexpr, CONSTRAINTS: tl.constexpr, operands: tl.tuple, NARROW: tl.constexpr = False) -> tl.tensor:
    """The result is $0, even if there is none."""
    return tl.inline_asm_elementwise(
        CODE, CONSTRAINTS, operands, tl.int16 if NARROW else tl.int32, is_pure=False, pack=1
    )


@triton.jit
def reserved(BYTES: tl.constexpr) -> tl.tensor:
    """What the launcher's `reserve` adds to the end of the dynamic shared memory, which follows the static."""
    CODE: tl.constexpr = """{ .shared .align 128 .b8 fixed[128]; .reg .b32 size;
        mov.u32 $0, fixed; mov.u32 size, %dynamic_smem_size; add.u32 $0, $0, size; }"""
    return _ptx(CODE, "=r", ()) + (128 - BYTES)


@triton.jit
def warp() -> tl.tensor:
    """This warp's number. A branch on it may hold nothing for which Triton needs a barrier."""
    return _ptx("{ mov.u32 $0, %tid.x; shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1; }", "=r", ())


@triton.jit
def start_barriers(first: tl.tensor, thread: tl.tensor, COUNT: tl.constexpr, FETCHES: tl.constexpr) -> None:
    """Each takes eight bytes, and opens whenever that many fetches have landed."""
    CODE: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p mbarrier.init.shared::cta.b64 [$1], $2; }"
    _ptx(CODE, "=r,r,r", (first + 8 * thread, tl.where(thread < COUNT, 32 * FETCHES, 0)))
    release()
    tl.debug_barrier()


@triton.jit
def wait(barrier: tl.tensor, use: tl.tensor) -> None:
    """`use` counts how often it has opened before."""
    CODE: tl.constexpr = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again; }"
    _ptx(CODE, "=r,r,r", (barrier, use & 1))


@triton.jit
def release() -> None:
    """Show the copy engine this thread's writes, and those of others from before a barrier of the program."""
    _ptx("fence.proxy.async.shared::cta;", "=r", ())


@triton.jit
def wait_for_sends() -> None:
    """Until this warp's have read their buffers."""
    _ptx("cp.async.bulk.wait_group.read 0;", "=r", ())


@triton.jit
def skewed(buffer: tl.tensor, first: tl.tensor) -> tl.tensor:
    """The place in a buffer of the stretch that starts at the pointer `first`."""
    return buffer + (first.to(tl.int64) & 15).to(tl.int32)


@triton.jit
def _ends(place: tl.tensor, span: tl.tensor, lane: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The columns before a stretch's first whole vector and after its last, and the lanes that have one."""
    head, tail = (-place & 15) // SIZE, (place + span * SIZE & 15) // SIZE
    column = tl.where(lane < head, lane, span - tail + (lane - head))
    return column, (column >= 0) & (column < span)


@triton.jit
def fetch(
    buffer: tl.tensor, barrier: tl.tensor, first: tl.tensor, span: tl.tensor, bounds: tl.tuple, lane: tl.tensor
) -> None:
    """Start to copy `span` values in. Nothing is read outside the pointers `bounds`, the tensor's start and end."""
    place, begin, end = skewed(buffer, first), first.to(tl.int64), (first + span).to(tl.int64)
    low, high = begin & -16, end + 15 & -16
    if (low < bounds[0].to(tl.int64)) | (high > bounds[1].to(tl.int64)):
        column, wanted = _ends(place, span, lane, first.dtype.element_ty.primitive_bitwidth // 8)
        write(place, column, tl.load(first + column, wanted), wanted)
        release()
        low, high = begin + 15 & -16, end & -16
    size = tl.maximum((high - low).to(tl.int32), 0)
    _ptx(_FETCH, "=r,r,r,l,r", (barrier, place + (low - begin).to(tl.int32), low, size))


@triton.jit
def send(buffer: tl.tensor, first: tl.tensor, span: tl.tensor, lane: tl.tensor) -> None:
    """Start to copy `span` values out, after a `release`."""
    SIZE: tl.constexpr = first.dtype.element_ty.primitive_bitwidth // 8
    place = skewed(buffer, first)
    low, high = place + 15 & -16, place + span * SIZE & -16
    _ptx(_SEND, "=r,l,r,r", (first.to(tl.int64) + (low - place), low, high - low))
    column, wanted = _ends(place, span, lane, SIZE)
    tl.store(first + column, read(place, tl.where(wanted, column, 0), first.dtype.element_ty), wanted)


@triton.jit
def read(place: tl.tensor, column: tl.tensor, dtype: tl.constexpr, MORE: tl.constexpr = 0) -> tl.tensor:
    """The value in `column + MORE`. Kept apart, the constant costs no instruction."""
    if dtype.primitive_bitwidth == 16:
        bits = _ptx("ld.shared.b16 $0, [$1+$2];", "=h,r,n", (place + 2 * column, 2 * MORE), True)
    else:
        bits = _ptx("ld.shared.b32 $0, [$1+$2];", "=r,r,n", (place + 4 * column, 4 * MORE))
    return bits.to(dtype, bitcast=True)


@triton.jit
def write(place: tl.tensor, column: tl.tensor, value: tl.tensor, wanted: tl.tensor, MORE: tl.constexpr = 0) -> None:
    NARROW: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $4, 0; @p st.shared.b16 [$1+$2], $3; }"
    WIDE: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $4, 0; @p st.shared.b32 [$1+$2], $3; }"
    wanted = wanted.to(tl.int32)
    if value.dtype.primitive_bitwidth == 16:
        _ptx(NARROW, "=r,r,n,h,r", (place + 2 * column, 2 * MORE, value.to(tl.int16, bitcast=True), wanted))
    else:
        _ptx(WIDE, "=r,r,n,r,r", (place + 4 * column, 4 * MORE, value.to(tl.int32, bitcast=True), wanted))


@triton.jit
def read_words(address: tl.tensor, VECTORS: tl.constexpr) -> tl.tuple:
    """Four for each vector, from an address that 16 divides."""
    CODE: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    words: tl.tuple = ()
    for i in tl.static_range(VECTORS):
        words += tl.inline_asm_elementwise(
            CODE, "=r,=r,=r,=r,r", [address + 16 * i], (tl.uint32, tl.uint32, tl.uint32, tl.uint32), False, 1
        )
    return words


@triton.jit
def _skip(words: tl.tuple, wanted: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    rest: tl.tuple = ()
    for i in tl.static_range(len(words) - COUNT):
        rest += (tl.where(wanted, words[i + COUNT], words[i]),)
    return rest


@triton.jit
def read_run(place: tl.tensor, column: tl.tensor, COUNT: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """The values from `column` on, out of the aligned vectors that hold them. Eight divides `column` and `COUNT`."""
    SIZE: tl.constexpr = dtype.primitive_bitwidth // 8
    words = read_words((place & -16) + column * SIZE, COUNT * SIZE // 16 + 1)
    words = _skip(_skip(words, (place & 8) != 0, 2), (place & 4) != 0, 1)
    values: tl.tuple = ()
    for i in tl.static_range(COUNT * SIZE // 4):
        if SIZE == 4:
            values += (words[i].to(dtype, bitcast=True),)
        else:
            pair = ((words[i + 1].to(tl.uint64) << 32 | words[i]) >> (place & 2) * 8).to(tl.uint32)
            values += (pair.to(tl.uint16).to(dtype, bitcast=True), (pair >> 16).to(tl.uint16).to(dtype, bitcast=True))
    return values
