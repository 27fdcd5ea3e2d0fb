"""The kernels that differ when each key channel has its own decay. The serial ones are shared."""
