"""`python -m towline` is the `towline` command."""

import sys

from towline.cli import main

if __name__ == "__main__":
    sys.exit(main())
