"""Build the op, check it against its reference and time it. See --help."""

from te_ops._cli import run_script

if __name__ == "__main__":
    run_script("fake_quantize_float8")
