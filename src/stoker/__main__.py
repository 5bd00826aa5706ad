"""`python -m stoker`, which is also how torchrun starts it."""

import sys

from stoker.cli import main

if __name__ == "__main__":
    sys.exit(main())
