"""One-call fits that choose their own base, size and smoothness."""
