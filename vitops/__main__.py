import sys

from vitops.cli import main

sys.exit(main())
