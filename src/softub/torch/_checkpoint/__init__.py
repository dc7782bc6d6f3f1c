"""Checkpoints in the pool, for torch.distributed.checkpoint."""
