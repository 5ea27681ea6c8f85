import sys

from musasim.cli.main import main

sys.exit(main())
