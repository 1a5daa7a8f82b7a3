"""`python -m codebrim_tools`, which is also how torchrun starts it."""

import sys

from codebrim_tools.cli.main import main

sys.exit(main())
