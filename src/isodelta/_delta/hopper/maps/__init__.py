"""The affine maps of segments, for `split`. They need no queries and no outputs, and take two kernels.

With unit keys, X = (I + diag(beta) strict_lower(k k^T))^-1 and f = exp(G_C - G), a tile takes the state S (K x V) to

    exp(G_C) (I - k^T X diag(beta) k) S + k^T X diag(beta f) v

The gates have left X. `records` finds it for all tiles at once. `compose` then goes through a segment from its last
tile to its first, with P the product of the brackets so far and `later` that of the decays:

    Z = P k^T X;    N += later Z diag(beta f) v;    P -= Z diag(beta) k;    and at the end M = later P

In this direction N costs one product a tile. Going forward it would need a chain of three, like M.
"""
