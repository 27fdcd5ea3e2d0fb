"""Shared memory, as byte offsets, and the block of tokens in hand. Each stage overwrites the one before."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.kda import prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import requests
from isodelta._delta.hopper.step.requests import Job

# The rows of q, k and v share a 64 x 128 matrix. The log decays are fp32 [16, 128].
QUERIES, KEYS, VALUES, LOGS = map(gl.constexpr, (0, 2048, 4096, 2 * MATRIX.value))
# Then come the operands of the four levels within the block, and of the two across blocks.
PER_NEAR, PER_FAR, FAR = map(gl.constexpr, (6144, 8192, 3 * MATRIX.value))
# Each warp's block of P and its output then take the place of its level.
SCORES, OUT, READOUT = map(gl.constexpr, (0, 512, 2048))
AGAIN = gl.constexpr(512 + 256)  # bytes for a token whose log decays and key come again

WRITES, SOLVE = gl.constexpr(5 * MATRIX.value), gl.constexpr(7 * MATRIX.value)  # a fold's, and `inverse`'s
READERS = WRITES  # which leave room for the last block's
VECTORS = gl.constexpr(8 * MATRIX.value)  # `prepare`'s
SCALES, DECAY, OWN_JOB, CHOSEN, COUNT, NEAR = (
    gl.constexpr(VECTORS.value + prepare.VECTORS_SIZE.value + i) for i in (0, 512, 1024, 1256, 1264, 1280)
)
SHARED = NEAR.value + 16 * 68


class Block(NamedTuple):
    first: gl.tensor  # position
    row: gl.tensor  # of the rings, which holds that
    index: gl.tensor  # in its tile


@gluon.jit
def recall() -> Job:
    return requests.recall(ptx.anew(shared(OWN_JOB)))
