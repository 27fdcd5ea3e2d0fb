"""The rules for moving a `history.Cursor`. They take plain scalars, so Triton and Gluon kernels both call them."""

import triton
import triton.language as tl

from isodelta._delta import call, history

TILE, MAX_LENGTH = tl.constexpr(call.TILE), tl.constexpr(history.MAX_LENGTH)


@triton.jit
def is_sound(cursor: tl.tuple, stamp: tl.tensor, MAX_DRAFTS: tl.constexpr) -> tl.tensor:
    """Whether a cache of this format wrote the cursor. If so, it names fewer than 64 + MAX_DRAFTS rows."""
    length, pending, folded, found = cursor
    ours = ((found | 1) == (stamp | 1)) | ((length | pending | found) == 0)
    counts = (pending >= 0) & (pending <= MAX_DRAFTS) & (folded >= 0) & (folded % TILE == 0) & (folded <= length)
    return ours & counts & (length <= MAX_LENGTH) & (length - folded - TILE < MAX_DRAFTS - pending)


@triton.jit
def misses(
    before: tl.tensor, after: tl.tensor, slot: tl.tensor, slot_count: tl.tensor, position: tl.tensor, target: tl.tensor
) -> tl.tensor:
    """Whether a snapshot is asked for that a history growing from one length to the other cannot give."""
    unreached = (position <= before) | (position > after) | (position % TILE != 0)
    return (target >= 0) & (unreached | (target >= slot_count) | (target == slot))


@triton.jit
def admit(
    cursor: tl.tuple, stamp: tl.tensor, slot: tl.tensor, slot_count: tl.tensor, tokens: tl.tensor, drafts: tl.tensor,
    position: tl.tensor, target: tl.tensor, MAX_DRAFTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether a request with at least one token is at fault, and otherwise the cursor after it.

    Load the cursor only if 0 <= slot < slot_count. `stamp` is the one to leave, and `target` is negative without a
    snapshot. Pass the request's numbers at their full width.
    """
    length, pending, folded, found = cursor
    fault = (slot >= slot_count) | (is_sound(cursor, stamp, MAX_DRAFTS) == 0)
    fault |= (found != stamp) & (length + pending > folded)  # the rows were stored under the other normalisation

    sure = tokens - drafts
    committed = length + tl.cast(sure > 0, tl.int64) * (pending + tl.cast(sure, tl.int64))
    provisional = drafts + tl.cast(sure == 0, tl.int32) * pending
    fault |= (drafts < 0) | (sure < 0) | (drafts > MAX_DRAFTS) | (provisional > MAX_DRAFTS) | (committed > MAX_LENGTH)
    fault |= misses(length, committed, slot, slot_count, position, target)
    committed = committed.to(tl.int32)
    return fault, (committed, provisional.to(tl.int32), committed & -TILE, stamp)
