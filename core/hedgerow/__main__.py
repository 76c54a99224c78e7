import sys

from hedgerow._cli import main

sys.exit(main())
