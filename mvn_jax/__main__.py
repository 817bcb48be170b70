import sys

from mvn_jax._cli import main

sys.exit(main())
