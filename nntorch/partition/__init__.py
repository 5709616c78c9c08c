"""SINGA's partitioning: a Network whose nodes are divided among the ranks of a process group.

A tensor is cut on one axis, or is whole on every rank. The gradient of a whole one is left in shares that sum to it
over the ranks, so every op's backward is its plain adjoint, and a weight that is held whole sums its gradient once.
"""
