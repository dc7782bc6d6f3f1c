"""Load/store on remote memory, and pools of it."""
