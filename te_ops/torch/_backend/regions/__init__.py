"""Cuts a graph into regions, and runs each as a kernel."""
