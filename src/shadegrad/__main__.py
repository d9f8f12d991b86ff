import sys

from shadegrad.cli import main

sys.exit(main())
