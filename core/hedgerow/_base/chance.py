"""The one source of randomness for decisions. Read `draw` through the module: simulations replace it.

It is not the global generator, whose sequence a program may have seeded and rely on.
"""

import random

from hedgerow._base.shared import on_fork

_generator = random.Random()
on_fork(_generator.seed)

draw = _generator.random
