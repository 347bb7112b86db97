"""Settings of a test process that save time and change no result. Importing this module applies them."""

import gc
import os

os.fsync = lambda descriptor: None  # no test cuts the power, so none waits for the disk
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # trust the CPU's flags, without a trial build for each
gc.set_threshold(50_000)  # by default the collector walks torch's and transformers' modules again and again
