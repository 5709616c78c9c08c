"""Workloads, and the measurement of their memory and speed."""
