"""``python -m jaxops``: ``check`` tests every op on the present device, and ``tune`` times them."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxops import _triton as triton
from jaxops._dispatch.devices import available_kernel
from jaxops._tune.command import tune
from jaxops._tune.grid import tunable_ops
from jaxops.testing._catalogue import RAGGED, subject_for
from jaxops.testing._numerics import compare, finite_differences
from jaxops.testing._transformations import forward_mode
from jaxops.vjp.core.record import OPS, Op


def _failures(op: Op, residual: str, implementation: str) -> Iterator[str]:
    for sample in range(len(op.samples)):
        try:
            subject = subject_for(op, sample, residual, implementation, RAGGED)
            compare(subject, jnp.float32)
            if implementation != "autodiff":
                compare(subject, jnp.bfloat16)
            if implementation == "xla":
                small = subject_for(op, sample, residual, implementation)
                forward_mode(small)
                if small.is_true_derivative:
                    finite_differences(small)
        except Exception as error:
            yield f"{op.name}, {residual}, {implementation}: {type(error).__name__}: {error}"


def check(names: Sequence[str]) -> int:
    kernel = available_kernel()
    columns = [c for c in ("xla", kernel, triton.is_usable() and "triton", "autodiff") if c]
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    if not triton.is_usable():
        print("Triton is not checked: it needs the extra jaxops[triton].")
    elif jax.default_backend() != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"
        print("There is no GPU, so Triton runs in its interpreter.")
    print(f"{'op':22}{'residual':10}" + "".join(f"{column:11}" for column in columns).rstrip())

    failures: list[str] = []
    # A GPU would otherwise multiply float32 matrices with 10-bit mantissas.
    with jax.default_matmul_precision("highest"):
        for op in (OPS[name] for name in names):
            for position, residual in enumerate(op.residuals):
                row = f"{op.name:22}{residual:10}"
                for column in columns:
                    if column not in op.implementations or (column == "autodiff" and position):
                        row += f"{'-':11}"
                        continue
                    found = list(_failures(op, residual, column))
                    row += f"{'FAILED' if found else 'ok':11}"
                    failures += found
                print(row.rstrip(), flush=True)
    print("", *failures, f"{len(failures)} failed" if failures else "All ok.", sep="\n")
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxops")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check", help="compare each op with stock JAX and with finite differences on this device"
    )
    checking.add_argument("ops", nargs="*", metavar="op", help="the ops to check (default: all)")
    tuning = commands.add_parser("tune", help="time the kernels on this GPU, and save the winners")
    tuning.add_argument("--ops", nargs="+", metavar="op", help="default: all that have a kernel")
    tuning.add_argument(
        "--output", type=Path, default="jaxops-tuning.json", help="default: %(default)s"
    )
    tuning.add_argument(
        "--seconds", type=float, default=280, help="stop after this long (default: %(default)s)"
    )
    tuning.add_argument(
        "--interpret", action="store_true", help="a tiny trial without a GPU; times mean nothing"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    known = sorted(OPS) if options.command == "check" else tunable_ops()
    names = [name for given in options.ops or known for name in given.split(",") if name]
    if unknown := [name for name in names if name not in known]:
        problem = "no kernel for" if unknown[0] in OPS else "unknown op"
        parser.error(f"{problem} {unknown[0]!r}; choose from {', '.join(known)}")
    if options.command == "check":
        return check(names)
    if not options.seconds > 0:
        parser.error(f"--seconds must be positive; got {options.seconds}")
    output = options.output.expanduser()
    return tune([*dict.fromkeys(names)], output, options.seconds, options.interpret)


if __name__ == "__main__":
    sys.exit(main())
