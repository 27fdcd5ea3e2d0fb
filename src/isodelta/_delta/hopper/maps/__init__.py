"""The affine maps of segments, for `split`. They need no queries and no outputs.

N is what the forward's chain makes of zeros, and M what it makes of the identity without values. So their errors are
of the serial path's kind, and lie in the span of the keys. (Multiplying the tiles' maps from the last to the first
would take two thirds of the products. But on a repeated key its errors leave that span, where nothing erases them.)

`reach` finds the tiles that count, `records` solves their triangles all at once, and `compose` runs the chains.
"""
