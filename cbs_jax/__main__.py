import sys

from cbs_jax.cli import main

sys.exit(main())
