"""How many random cases the tests try."""

import os

TIMES = int(os.environ.get("MOORAGE_TEST_TIMES", "1"))
