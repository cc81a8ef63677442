"""One training step, and the loops around it: a plain one, and Lightning's for its options."""
