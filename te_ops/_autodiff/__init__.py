"""Reverse-mode differentiation, from a TE graph to a TE graph.

A cotangent is the gradient with respect to a tensor, and a bprop is a gradient rule that is
registered for a whole op.

    backward     the entry point: walks the graph from its outputs to its inputs
    bprop        calls an op's registered rule, in place of the stages inside it
    stage        the chain rule through one stage's expression, down to its loads
    derivatives  the table of scalar derivatives
    transpose    turns a load's gradient, a scatter, into a gather where it can
    scatters     makes a scatter-add where it cannot, and differentiates one
    indices      solves a load's index equations
    sums         factors the gather's sums, so that they take fewer passes
    cotangent    cotangents with predicates, which keep a masked NaN out of a gradient
    support      recovers those masks after a sum or a bprop
    saving       chooses what the forward op saves for the backward op
    cut          rewrites the backward graph to read what was saved
    expressions  helpers on TVM's scalar expressions
"""
