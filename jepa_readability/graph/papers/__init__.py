"""Graph-JEPA on a corpus of papers (Rabby and Auer, arXiv:2608.20516)."""
