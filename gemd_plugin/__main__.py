import sys

from gemd_plugin.cli import main

if __name__ == "__main__":
    sys.exit(main())
