"""The Triton kernels. All but `rerun` serve the Hopper path too."""
