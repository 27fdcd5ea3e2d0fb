"""The norms' kernels for odd and for wide rows, which pass through shared memory. Their `PLAN` is a `tiling.Staged`."""
