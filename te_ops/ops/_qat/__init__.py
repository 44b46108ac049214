"""The private ops that an accelerated quantisation-aware training (QAT) layer runs."""
