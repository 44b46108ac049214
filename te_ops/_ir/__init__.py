"""The intermediate representation: expressions, indices, loop nests and graphs.

With them are a printer, a verifier, and the remarks that compiler passes make.
"""
