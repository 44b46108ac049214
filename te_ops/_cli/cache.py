"""The `cache` command."""

import typer

from te_ops._bench.display import megabytes
from te_ops._runtime import cache

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    """Show, list or clear the kernel cache."""
    if context.invoked_subcommand is None:
        print(cache.directory(), usage(), sep="\n")


def usage() -> str:
    limit = f"{cache.capacity() / 2**20:g} MiB"
    return f"{_kernels(len(cache.entries()))}, {megabytes(cache.size())} of at most {limit}"


@app.command("list")
def list_kernels() -> None:
    """List the cached kernels, the most recently used last."""
    for entry in cache.entries():
        print(f"{megabytes(entry.size):>9}  {cache.describe(entry)}")


@app.command()
def clear() -> None:
    """Remove every cached kernel."""
    print(f"Removed {_kernels(cache.clear())} from {cache.directory()}")


def _kernels(count: int) -> str:
    return f"{count} kernel{'s' * (count != 1)}"
