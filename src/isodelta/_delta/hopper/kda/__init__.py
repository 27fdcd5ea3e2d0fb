"""KDA's own parts of the forward kernel: its prepare, and the blocks that run it. The chain is GDN's."""
