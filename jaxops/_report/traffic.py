"""What a program compiled for a GPU launches and moves."""

import math
import re
from dataclasses import dataclass

_INSTRUCTION = re.compile(r"\s*(ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_PRODUCT = re.compile(r'custom_call_target="__cu(blas|dnn)|"kind":"__cudnn')
_FREE = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "opt-barrier",
    "fusion-done",
}


@dataclass(frozen=True)
class _Instruction:
    opcode: str
    size: int
    operands: list[str]
    attributes: str


Computation = dict[str, _Instruction]  # in order; the root is last


@dataclass(frozen=True)
class Traffic:
    launches: int
    bytes: int


def traffic(hlo: str, with_products: bool = True) -> Traffic:
    """Count the operands and results of each launch in optimised HLO, and our kernels' re-reads.

    A loop's body counts once per iteration. The products are the calls to cuBLAS and cuDNN.
    """
    computations = _parse(hlo)

    def of_computation(computation: Computation) -> Traffic:
        parts = [of_launch(i, computation) for i in computation.values() if i.opcode not in _FREE]
        return Traffic(sum(part.launches for part in parts), sum(part.bytes for part in parts))

    def of_launch(launch: _Instruction, computation: Computation) -> Traffic:
        called = re.search(r"calls=(%[\w.-]+)", launch.attributes)
        # A product that writes into part of an array is wrapped in a fusion.
        parts = [launch, *(computations[called[1]].values() if called else ())]
        if not with_products and any(_PRODUCT.search(part.attributes) for part in parts):
            return Traffic(0, 0)
        if launch.opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', launch.attributes)
            if trips is None:
                raise NotImplementedError("cannot count a loop of unknown length")
            body = of_computation(
                computations[re.findall(r"body=(%[\w.-]+)", launch.attributes)[0]]
            )
            return Traffic(body.launches * int(trips[1]), body.bytes * int(trips[1]))
        if launch.opcode in ("conditional", "call"):
            raise NotImplementedError(f"cannot count the traffic of a {launch.opcode}")
        if called:
            return Traffic(1, _fusion_bytes(computations[called[1]]))
        operands = sum(computation[name].size for name in set(launch.operands))
        rereads = sum(map(int, re.findall(r"rereads_(\d+)", launch.attributes)[:1]))
        return Traffic(1, launch.size + operands + rereads)

    return of_computation(computations["ENTRY"])


def _fusion_bytes(fusion: Computation) -> int:
    """A slice reads only its part, and an update in place writes only its part."""

    def read(name: str) -> int:
        total = 0
        for user_name, user in fusion.items():
            if name not in user.operands:
                continue
            if user.opcode == "bitcast":
                total += read(user_name)
            elif user.opcode in ("slice", "dynamic-slice"):
                total += user.size
            elif user.opcode != "dynamic-update-slice" or user.operands[0] != name:
                total += fusion[name].size
        return min(total, fusion[name].size)

    def written(instruction: _Instruction) -> int:
        if instruction.opcode in ("tuple", "bitcast"):
            return sum(written(fusion[name]) for name in instruction.operands)
        in_place = instruction.opcode == "dynamic-update-slice"
        return fusion[instruction.operands[1]].size if in_place else instruction.size

    parameters = [name for name, instruction in fusion.items() if instruction.opcode == "parameter"]
    return sum(map(read, parameters)) + written(next(reversed(fusion.values())))


def _parse(hlo: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    current: Computation = {}
    for line in hlo.splitlines():
        if line.startswith(("%", "ENTRY")):
            current = computations[line.split()[0]] = {}
        elif match := _INSTRUCTION.fullmatch(line):
            _, name, result, opcode, operands, attributes = match.groups()
            size = sum(
                math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) // 8
                for _, bits, shape in _ARRAY.findall(result)
            )
            current[name] = _Instruction(
                opcode, size, re.findall(r"%[\w.-]+", operands), attributes
            )
    return computations
