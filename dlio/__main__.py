import sys

from dlio.cli import main

sys.exit(main())
