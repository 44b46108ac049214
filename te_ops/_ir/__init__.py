"""The intermediate representation: expressions, indices, loop nests and graphs.

With them are a printer, a verifier, the remarks that compiler passes make, and the reader of TE's
index expressions, which lowering and autodiff share.
"""
