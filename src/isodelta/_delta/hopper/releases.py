"""What differs between Triton releases."""


def supported() -> bool:
    return False
