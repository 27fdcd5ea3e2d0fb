"""KDA's own step. Its prepare costs too much to repeat for every token, so it advances by blocks of 16 tokens.

`block` computes one, and takes the earlier blocks' share from the `notes` that each left when it was complete.
"""
