"""The process around the computation: devices, signals and progress."""

import time

IMPORTED_AT = time.time()
