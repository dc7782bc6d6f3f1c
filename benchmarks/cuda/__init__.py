"""softub on GPU memory, beside torch's own copies: run `python -m benchmarks.cuda`.

`rows` is the table. The command alternates a row's two `trials` in an initiator process, which
starts a `home` process for the far end. Both last from row to row, since each takes seconds to
import torch and start CUDA.
"""
