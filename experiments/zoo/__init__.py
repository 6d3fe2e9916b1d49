"""Small trained runs, healthy and broken, on which the audit's errors are counted."""
