"""The private ops that an accelerated quantisation-aware layer runs."""
