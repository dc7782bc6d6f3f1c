"""The memory pool.

The directory records where each region's bytes are, and every change to it is one transaction.
Lenders reconcile their memory with it, and borrowers follow it, so any survivor can finish or undo
the work of a process that died. If it loses entries, the lenders restore them.
"""
