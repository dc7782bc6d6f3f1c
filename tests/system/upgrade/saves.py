"""Checkpoints that the release saves, and this code loads."""

NBYTES = 1 << 20
DEFINE_SAVE = """
    import torch, torch.distributed.checkpoint as dcp, softub.torch

    def save(series, weights):
        for step, data in weights.items():
            tensor = torch.frombuffer(bytearray(data), dtype=torch.int32).reshape(-1, 1024)
            dcp.save({"weights": tensor, "step": step}, storage_writer=series.writer(step))
"""


def load(series, id=None):
    """The step and the weights."""
    # Here, since collecting the quick tests must not need torch.
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"weights": torch.zeros(NBYTES // 4096, 1024, dtype=torch.int32), "step": 0}
    dcp.load(state, storage_reader=series.reader(id))
    return state["step"], state["weights"].numpy().tobytes()
