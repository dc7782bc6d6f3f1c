"""The memory pool.

The directory says where each region's bytes are, and every change to it is one transaction. Lenders
make what they hold match it, and borrowers follow it. Neither keeps a plan that the directory
lacks, so whoever is left can finish or undo the work of a process that died.
"""
