import sys

from teamtape.cli.main import main

sys.exit(main())
