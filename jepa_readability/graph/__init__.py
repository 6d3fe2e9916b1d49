"""Graph-JEPA on a corpus of papers, with its ceilings and the audits of its target."""
