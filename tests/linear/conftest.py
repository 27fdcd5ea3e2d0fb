from rowtools import interpreted, kernel_device  # noqa: F401
