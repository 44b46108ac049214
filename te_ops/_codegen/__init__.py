"""From scheduled TIR to machine code or source."""
