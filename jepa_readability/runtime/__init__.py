"""Errors, atomic files, locks, signals, devices, hosts and the execution plan."""
