"""The Triton kernels. All but `rerun` and `plain` serve the Hopper path too."""
