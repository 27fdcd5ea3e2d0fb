"""KDA's own parts of the step. Its prepare costs too much to repeat for every token, so there are two routes.

`tile` rebuilds the open tile, as GDN does, and leaves `notes` on its complete blocks of 16 tokens. While new tokens
stay within the next block, `block` computes only that one, with a warp for each value head.
"""
