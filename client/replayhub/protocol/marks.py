"""Where a row stands in its episode, as bits. A row without OPENS follows on from the one before.

Exported files hold these values, so they never change.
"""

import numpy as np
from numpy.typing import NDArray

Marks = NDArray[np.uint8]

START = np.uint8(1)
# The steps before it in its episode are missing.
RESUME = np.uint8(2)
# It belongs to no stream.
ALONE = np.uint8(4)
END = np.uint8(8)

OPENS = START | RESUME | ALONE
