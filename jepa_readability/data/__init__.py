"""Sources: what a study trains on, and what it probes."""
