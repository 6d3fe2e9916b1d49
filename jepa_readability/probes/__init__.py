"""How readable each known factor is from frozen tokens."""
