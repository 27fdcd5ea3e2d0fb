"""Hopper instructions that Gluon lacks, renames between releases, or surrounds with block-wide barriers.

A scalar here is one thread's value, and may differ from its neighbour's. Shared memory is named by byte address.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def do(text: gl.constexpr, constraints: gl.constexpr = None, operands: gl.tuple = None) -> None:
    """An instruction without a result. Its operands count from $1."""
    if operands is None:
        gl.inline_asm_elementwise(text + " // $0", "=r", [], gl.int32, False, 1)
    else:
        gl.inline_asm_elementwise(text + " // $0", "=r" + constraints, operands, gl.int32, False, 1)


@gluon.jit
def do_once(text: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> None:
    """The same by one thread of the warp."""
    do("{ .reg .pred p; elect.sync _|p, -1; @p " + text + " }", constraints, operands)


@gluon.jit
def read(name: gl.constexpr) -> gl.tensor:
    """A special register, or a symbol's address."""
    return gl.inline_asm_elementwise("mov.u32 $0, " + name + ";", "=r", [], gl.int32, True, 1)


@gluon.jit
def pin() -> None:
    """ptxas moves no instruction across a performance-monitor event, which otherwise does nothing."""
    do("pmevent 1;")


@gluon.jit
def keep_rolled() -> None:
    """At the top of a loop's body."""
    do('.pragma "nounroll";')


@gluon.jit
def remainder(x: gl.tensor, divisor: gl.constexpr) -> gl.tensor:
    """For x below 2^29. Given `%`, LLVM makes a loop variable of each address that follows, and registers run out."""
    text: gl.constexpr = "mul.hi.u32 $0, $1, $2; mad.lo.s32 $0, $0, $3, $1;"
    return gl.inline_asm_elementwise(text, "=&r,r,n,n", [x, (2**32 - 1) // divisor + 1, -divisor], gl.int32, True, 1)


@gluon.jit
def opaque_add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """LLVM would regroup the sum into parts that it can hoist out of loops, where each costs a register."""
    return gl.inline_asm_elementwise("add.s32 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def settled(x: gl.tensor) -> gl.tensor:
    """LLVM computes these floats before this point, so that their sources die, and uses them only after it."""
    return gl.inline_asm_elementwise("// $0", "=f,0", [x], gl.float32, False, 1)


@gluon.jit
def anew(x: gl.tensor) -> gl.tensor:
    """An integer. Addresses and masks that follow from it are not computed earlier, when they would hold registers."""
    return gl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [gl.to_tensor(x)], gl.int32, False, 1)


@gluon.jit
def thread_here() -> gl.tensor:
    """The thread's index, read in place, so that nothing computed from it is hoisted out of a loop."""
    return gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, False, 1)


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


# Warps and warpgroups.


@gluon.jit
def lane() -> gl.tensor:
    return read("%tid.x") & 31


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """Tells ptxas that the whole warp agrees on x, so that what follows from it can live in uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def warp() -> gl.tensor:
    return uniform(read("%tid.x") >> 5)


@gluon.jit
def across_lanes(operation: gl.constexpr, x: gl.tensor) -> gl.tensor:
    """The "add", "min" or "max" of the warp's int32 values."""
    return gl.inline_asm_elementwise("redux.sync." + operation + ".s32 $0, $1, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def from_lower_lane(x: gl.tensor, distance: gl.constexpr) -> gl.tensor:
    """Zero where there is no such lane."""
    text: gl.constexpr = "{ .reg .pred p; shfl.sync.up.b32 $0|p, $1, $2, 0, -1; @!p mov.b32 $0, 0; }"
    return gl.inline_asm_elementwise(text, "=f,f,r", [x, distance], gl.float32, False, 1)


@gluon.jit
def from_upper_lane(x: gl.tensor, distance: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = "{ .reg .pred p; shfl.sync.down.b32 $0|p, $1, $2, 31, -1; @!p mov.b32 $0, 0; }"
    return gl.inline_asm_elementwise(text, "=f,f,r", [x, distance], gl.float32, False, 1)


@gluon.jit
def sync_warp() -> None:
    do("bar.warp.sync -1;")


@gluon.jit
def sync_warpgroup(warps: gl.tensor = None) -> None:
    """With `warps`, only so many of a block's one warpgroup take part."""
    if warps is None:
        do("bar.sync $1, 128;", ",r", (read("%tid.x") >> 7,))
    else:
        do("bar.sync 1, $1;", ",r", (32 * warps,))


@gluon.jit
def take_registers(count: gl.constexpr) -> None:
    do("setmaxnreg.inc.sync.aligned.u32 $1;", ",n", (count,))


@gluon.jit
def yield_registers(count: gl.constexpr) -> None:
    do("setmaxnreg.dec.sync.aligned.u32 $1;", ",n", (count,))


# Barriers in shared memory. A warp arrives once, for all its threads.


@gluon.jit
def init_barrier(barrier: gl.tensor, arrivals: gl.constexpr) -> None:
    do_once("mbarrier.init.shared::cta.b64 [$1], $2;", ",r,r", (barrier, arrivals))


@gluon.jit
def wait(barrier: gl.tensor, parity: gl.tensor) -> None:
    text: gl.constexpr = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again; }"
    do(text, ",r,r", (barrier, parity))


@gluon.jit
def arrive(barrier: gl.tensor) -> None:
    sync_warp()
    do_once("mbarrier.arrive.shared::cta.b64 _, [$1];", ",r", (barrier,))


@gluon.jit
def expect(barrier: gl.tensor, size: gl.constexpr) -> None:
    """Arrive, and make the barrier wait for copies of `size` bytes too."""
    do_once("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", ",r,r", (barrier, size))


@gluon.jit
def in_block(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """The same place in the shared memory of another block of the cluster."""
    return gl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, rank], gl.int32, True, 1
    )


@gluon.jit
def arrive_remotely(barrier: gl.tensor, wanted: gl.tensor) -> None:
    """Each lane that wants to, on a barrier from `in_block`."""
    sync_warp()
    do("@$2 mbarrier.arrive.shared::cluster.b64 _, [$1];", ",r,b", (barrier, wanted))


# The copy engine. `place` is five coordinates of a tensor map.


@gluon.jit
def fence_copy_engine() -> None:
    """Orders ordinary writes to shared memory before reads by the copy engine or `wgmma`."""
    do("fence.proxy.async.shared::cta;")


@gluon.constexpr_function
def _copy_to(copy: str, operands: str, blocks: int) -> str:
    """The mask is text. As an operand, LLVM may merge two branches' copies, find it no constant, and drop both."""
    return f"{copy}.multicast::cluster{operands}, {blocks};" if blocks else f"{copy}{operands};"


@gluon.jit
def load_box(
    buffer: gl.tensor, tensor_map: gl.tensor, place: gl.tuple, barrier: gl.tensor, blocks: gl.constexpr
) -> None:
    """To this block if `blocks` is 0, else to each block whose bit it sets."""
    copy: gl.constexpr = "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
    text: gl.constexpr = _copy_to(copy, " [$1], [$2, {$4, $5, $6, $7, $8}], [$3]", blocks)
    do_once(text, ",r,l,r,r,r,r,r,r", (buffer, tensor_map, barrier) + place)


@gluon.jit
def load_bytes(
    buffer: gl.tensor, source: gl.tensor, size: gl.constexpr, barrier: gl.tensor, blocks: gl.constexpr = 0
) -> None:
    """`blocks` as above."""
    copy: gl.constexpr = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    do_once(_copy_to(copy, " [$1], [$2], $3, [$4]", blocks), ",r,l,n,r", (buffer, source, size, barrier))


@gluon.jit
def store_bytes(target: gl.tensor, buffer: gl.tensor, size: gl.constexpr) -> None:
    """Returns once they have arrived."""
    do_once("cp.async.bulk.global.shared::cta.bulk_group [$1], [$2], $3;", ",l,r,n", (target, buffer, size))
    do("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;")


@gluon.jit
def store_box(buffer: gl.tensor, tensor_map: gl.tensor, place: gl.tuple) -> None:
    text: gl.constexpr = "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [$2, {$3, $4, $5, $6, $7}], [$1];"
    do_once(text, ",r,l,r,r,r,r,r", (buffer, tensor_map) + place)


@gluon.jit
def await_stores() -> None:
    """Until their buffers have been read."""
    do("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")


@gluon.jit
def send(source: gl.tensor, target: gl.tensor, size: gl.constexpr, rank: gl.tensor, barrier: gl.tensor) -> None:
    """Copy bytes to another block, counting them on that block's barrier."""
    text: gl.constexpr = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];"
    do_once(text, ",r,r,r,r", (in_block(target, rank), source, size, in_block(barrier, rank)))


# Plain memory.


@gluon.jit
def declare_shared() -> None:
    """One use makes Gluon define the symbol `global_smem`. The launch gives it its real size.

    Any warp may write the first word here, so a barrier must come before that word's real use.
    """
    word = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    word.store(gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def shared(offset: gl.constexpr) -> gl.tensor:
    return read("global_smem") + offset


@gluon.jit
def load_shared(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.f32 $0, [$1];", "=f,r", [address], gl.float32, False, 1)


@gluon.jit
def load_shared_fours(address: gl.tensor) -> gl.tensor:
    """Each four of a thread's elements come from the first one's address."""
    text: gl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(text, "=f,=f,=f,=f,r,r,r,r", [address], gl.float32, False, 4)


@gluon.jit
def store_shared(address: gl.tensor, x: gl.tensor) -> None:
    if x.dtype == gl.float32:
        do("st.shared.f32 [$1], $2;", ",r,f", (address, x))
    else:
        do("st.shared.b8 [$1], $2;", ",r,r", (address, x.to(gl.int32)))


@gluon.jit
def copy_out(source: gl.tensor, target: gl.tensor) -> None:
    """Sixteen bytes of shared memory, to global memory."""
    text: gl.constexpr = (
        "{ .reg .b32 x<4>; ld.shared.v4.b32 {x0, x1, x2, x3}, [$1]; st.global.v4.b32 [$2], {x0, x1, x2, x3}; }"
    )
    do(text, ",r,l", (source, target))


@gluon.jit
def scale_row(address: gl.tensor, factor: gl.tensor) -> None:
    """Multiply 64 fp16 values in shared memory. The loop stays rolled, for a warp with few registers."""
    text: gl.constexpr = """{ .reg .b32 a, b, c, d, f, i, at; .reg .pred p; mov.b32 f, {$2, $2}; mov.b32 i, 0;
        again: .pragma "nounroll";
        shr.u32 at, $1, 3; add.u32 at, at, i; and.b32 at, at, 112; add.u32 at, at, $1;
        ld.shared.v4.b32 {a, b, c, d}, [at];
        mul.f16x2 a, a, f; mul.f16x2 b, b, f; mul.f16x2 c, c, f; mul.f16x2 d, d, f;
        st.shared.v4.b32 [at], {a, b, c, d};
        add.u32 i, i, 16; setp.lt.u32 p, i, 128; @p bra again; }"""
    do(text, ",r,h", (address, factor))


@gluon.jit
def draw_ticket(counter: gl.tensor) -> gl.tensor:
    """For one warp."""
    text: gl.constexpr = "mov.u32 $0, 0; @$2 atom.global.add.u32 $0, [$1], 1;"
    return uniform(gl.inline_asm_elementwise(text, "=&r,l,b", [counter, lane() == 0], gl.int32, False, 1))


@gluon.jit
def prefetch(pointer: gl.tensor, size: gl.constexpr) -> None:
    """Each thread brings its own bytes to L2."""
    for line in gl.static_range(0, size, 128):
        do("prefetch.global.L2 [$1 + $2];", ",l,n", (pointer, line))


@gluon.jit
def store_global(pointer: gl.tensor, x: gl.tensor, PAIRS: gl.constexpr) -> None:
    """`gl.store` would take the block's warpgroups for copies of one another, and let only the first one write.

    With PAIRS, each two neighbouring columns are adjacent and aligned in memory.
    """
    WIDE: gl.constexpr = pointer.dtype.element_ty.primitive_bitwidth == 32
    operands = pointer, x.to(pointer.dtype.element_ty).to(gl.int32 if WIDE else gl.int16, bitcast=True)
    if WIDE:
        if PAIRS:
            gl.inline_asm_elementwise("st.global.v2.b32 [$2], {$4, $5};", "=r,=r,l,l,r,r", operands, gl.int32, False, 2)
        else:
            do("st.global.b32 [$1], $2;", ",l,r", operands)
    elif PAIRS:
        gl.inline_asm_elementwise("st.global.b32 [$2], $4;", "=r,=r,l,l,r", operands, gl.int32, False, 2)
    else:
        do("st.global.b16 [$1], $2;", ",l,h", operands)


@gluon.jit
def store_pairs(pointer: gl.tensor, x: gl.tensor, wanted: gl.tensor) -> None:
    """16-bit values in PAIRS, with a mask."""
    text: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $5, 0; @p st.global.b32 [$2], $4; }"
    operands = pointer.to(gl.int64), x, wanted.to(gl.int32)
    gl.inline_asm_elementwise(text, "=r,=r,l,l,r,r,r", operands, gl.int32, False, 2)


@gluon.jit
def load_global(pointer: gl.tensor, PAIRS: gl.constexpr) -> gl.tensor:
    """PAIRS as above."""
    dtype: gl.constexpr = pointer.dtype.element_ty
    if not PAIRS:
        return gl.load(pointer)
    elif dtype.primitive_bitwidth == 32:
        return gl.inline_asm_elementwise(
            "ld.global.v2.f32 {$0, $1}, [$2];", "=f,=f,l,l", [pointer], gl.float32, False, 2
        )
    else:
        return gl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l,l", [pointer], dtype.value, False, 2)
