"""l2norm, RMSNorm and gated RMSNorm: one row reduction, with different things before and after it."""
