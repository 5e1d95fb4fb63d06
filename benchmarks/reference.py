"""The table of ops, from their records: ``python -m benchmarks.reference``."""

import argparse
import inspect
from collections.abc import Iterator

import jaxops
from benchmarks.tables import RESULTS, markdown, publish
from jaxops._report.compiler import saved_bytes
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS, Op

PAGE = f"{RESULTS}/formulas.md"


def _signature(op: Op) -> str:
    signature = inspect.signature(op.function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name not in ("residual", "implementation")
    ]
    text = str(inspect.Signature(parameters))
    return op.name + text.replace(repr(jaxops.silu), "silu")


def _bytes(op: Op, residual: str) -> str:
    """What the op's first sample saves, per element of its first floating argument."""
    subject = subject_for(op, 0, residual, sizes={"batch": 64, "features": 1024})
    floats = [subject.args[position] for position in subject.floats]
    saved = saved_bytes(subject.of_floats(subject.function, subject.args), *floats)
    return f"{round(saved / floats[0].size, 3):g}"


def _rows() -> Iterator[list[str]]:
    for _, op in sorted(OPS.items()):
        kernels = op.gpu_kernels
        automatic = kernels and (kernels.forward_widths or kernels.backward_widths)
        kernel = "by default" if automatic else "on request" if kernels else "none"
        kernel = "cuDNN" if op.has_cudnn else kernel
        residuals = ", ".join(f"`{name}` ({_bytes(op, name)})" for name in op.residuals)
        formula, derivative = ("<br>".join(f"`{s}`" for s in part.split("; ")) for part in op.math)
        yield [f"`{_signature(op)}`", formula, derivative, residuals, kernel]


def table() -> str:
    return markdown(
        ["Op", "Formula", "Derivative", "Residuals (bytes saved)", "GPU kernel"], _rows()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update results/formulas.md")
    publish(PAGE, "ops", table(), parser.parse_args().write)
