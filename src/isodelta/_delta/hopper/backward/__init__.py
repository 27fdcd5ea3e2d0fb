"""The gated delta rule's backward on Hopper, for bf16. `cpu_backward` has the formulas.

Two `sweeps` run side by side: one carries the state forward and leaves U, the other carries its gradient back and
leaves dv. Each keeps its state once in a chunk of two tiles. A chunk that both have passed needs no other, and
`gradients` turns it into dq, dk, dg and dbeta. Memory bounds both kernels, and a state at every tile would be half
of its traffic.

U here lacks the factor beta, so that dbeta is a row's product of U and dv / beta.
"""
