"""The schedule rules for the CPU. Each step becomes one loop over tasks, usually parallel."""
