"""Errors, atomic files, locks, signals, devices and the execution plan."""
