import sys

from sslrun.apps.cli import main

if __name__ == "__main__":
    sys.exit(main())
