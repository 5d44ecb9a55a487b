"""`python -m jaxops`."""

import sys

from jaxops.cli import main

if __name__ == "__main__":
    sys.exit(main())
