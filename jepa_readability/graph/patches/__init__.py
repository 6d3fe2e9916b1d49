"""The original Graph-JEPA (Skenderi et al., arXiv:2309.16014), on any graphs."""
