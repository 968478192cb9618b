import sys

from asyncload._cli import main

if __name__ == "__main__":
    sys.exit(main())
