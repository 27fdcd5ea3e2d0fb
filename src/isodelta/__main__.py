"""`python -m isodelta`."""

import sys

from isodelta._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
