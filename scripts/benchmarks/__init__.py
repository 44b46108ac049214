"""What only the benchmark scripts use. It is not part of the wheel."""
