"""The work in a compiled TPU program, from its HLO text.

XLA's own cost analysis counts a loop's body once. Here every turn counts, where the text tells how many there are, and
of a conditional's branches the costliest. Pallas kernels report neither FLOPs nor cycles.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache

_HEADER = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


@dataclass(frozen=True)
class Work:
    """Of one chip. `collectives` are the bytes that it sends, by kind; `blocking_bytes` overlap with nothing."""

    flops: int
    cycles: int
    collectives: dict[str, int]
    collective_bytes: int
    blocking_bytes: int
    kernels: list[str]


@dataclass(frozen=True)
class _Instruction:
    shape: str
    opcode: str
    rest: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,)]+)", self.rest.partition(")")[0])

    def attribute(self, name: str) -> str:
        match = re.search(rf"\b{name}=%?(\{{[^}}]*\}}|[^\s,]+)", self.rest)
        return match[1] if match else ""


type _Computation = dict[str, _Instruction]  # its root is also under ""


def work_of(text: str) -> Work:
    computations = _parse(text)

    @cache
    def totals(name: str) -> Counter[str]:
        computation, total = computations[name], Counter[str]()
        for instruction in (each for key, each in computation.items() if key):
            total += _own_work(name, computation, instruction)
            if instruction.opcode == "while":
                turns = _turns(computations, computation, instruction)
                total += Counter({key: turns * n for key, n in totals(instruction.attribute("body")).items()})
            elif instruction.opcode == "conditional":
                branches = re.findall(r"%([^\s,}]+)", instruction.attribute("branch_computations"))
                branches = branches or [instruction.attribute(f"{side}_computation") for side in ("true", "false")]
                total += totals(max(branches, key=lambda branch: totals(branch)["cycles"]))
            elif called := _called_by(instruction):
                inner = totals(called)
                # A fusion's own figure includes its parts, and what starts asynchronously blocks nothing.
                left_out = {"fusion": "cycles"}.get(
                    instruction.opcode, "blocking" * instruction.opcode.endswith("-start")
                )
                total += Counter({key: amount for key, amount in inner.items() if key != left_out})
        return total

    total = totals("")
    collectives = {kind: total[kind] for kind in _COLLECTIVES if total[kind]}
    kernels = sorted(set(re.findall(r'%([a-z_]+)[.\d]* = [^\n]*custom_call_target="tpu_custom_call"', text)))
    return Work(total["flops"], total["cycles"], collectives, sum(collectives.values()), total["blocking"], kernels)


def _called_by(instruction: _Instruction) -> str:
    names = {"fusion": "calls", "async-start": "calls", "call": "to_apply", "custom-call": "called_computations"}
    names["custom-call-start"] = names["custom-call"]
    return instruction.attribute(names[instruction.opcode]).strip("{%}") if instruction.opcode in names else ""


def _parse(text: str) -> dict[str, _Computation]:
    """The entry is under ""."""
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations["" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.match(line):
            current[found[2]] = _Instruction(*found.group(3, 4, 5))
            if found[1]:
                current[""] = current[found[2]]
    return computations


def _own_work(name: str, computation: _Computation, instruction: _Instruction) -> Counter[str]:
    work = Counter[str]()
    if cycles := re.search(r'"estimated_cycles":"(\d{1,18})"', instruction.rest):
        work["cycles"] = int(cycles[1])
    if instruction.opcode == "convolution":
        work["flops"] = _convolution_flops(computation, instruction)
    kind = instruction.opcode.removesuffix("-start")
    # A collective that is fused with computation appears in each of its parts; the last has this mark.
    is_fused = any("AsyncCollective" in each.rest for each in computation.values()) if kind in _COLLECTIVES else False
    is_part = name.startswith("async_collective_fusion") or is_fused
    if kind in _COLLECTIVES and (
        not is_part or any("AsyncCollectiveDone" in each.rest for each in computation.values())
    ):
        if name.startswith("all-reduce-scatter"):
            kind = "reduce-scatter"
        given, chips = sum(_bytes(computation[operand].shape) for operand in instruction.operands), _group(instruction)
        share = {"all-gather": chips - 1, "all-reduce": 2 * (chips - 1) / chips, "collective-permute": 1}
        work[kind] = round(given * share.get(kind, (chips - 1) / chips))
        if not is_part and not instruction.opcode.endswith("-start"):
            work["blocking"] = work[kind]
    return work


def _dimensions(shape: str) -> list[int]:
    match = _ARRAY.search(shape)
    return [int(size) for size in match[2].split(",") if size] if match else []


def _bytes(shape: str) -> int:
    return sum(math.prod(_dimensions(array[0])) * int(array[1] or 8) // 8 for array in _ARRAY.finditer(shape))


def _group(instruction: _Instruction) -> int:
    """The chips that take part in a collective together. The text has three ways to say so."""
    groups = instruction.rest.partition("replica_groups=")[2]
    if mesh := re.match(r"mesh\[(.*?)\].*? \{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    if iota := re.match(r"\[\d+,(\d+)\]", groups):
        return int(iota[1])
    return groups.partition("}")[0].count(",") + 1


def _convolution_flops(computation: _Computation, instruction: _Instruction) -> int:
    """The TPU compiler writes every matrix product as a convolution, with batch axes as padded or dilated windows."""
    labels = re.split("_|->", instruction.attribute("dim_labels"))
    shapes = [*(computation[operand].shape for operand in instruction.operands), instruction.shape]
    left, right, out = (dict(zip(names, _dimensions(s), strict=True)) for names, s in zip(labels, shapes, strict=True))
    window = {key: value.split("x") for key, value in re.findall(r"(\w+)=([^\s}]+)", instruction.attribute("window"))}
    products = out["b"] * out["f"] * right["i"]
    for axis in filter(str.isdecimal, out):
        stride, spread, gap = (
            int(window[k][int(axis)]) if k in window else 1 for k in ("stride", "lhs_dilate", "rhs_dilate")
        )
        padding = int(window["pad"][int(axis)].partition("_")[0]) if "pad" in window else 0
        places = (o * stride - padding + k * gap for o in range(out[axis]) for k in range(right[axis]))
        products *= sum(place % spread == 0 and 0 <= place // spread < left[axis] for place in places)
    return 2 * products


def _turns(computations: dict[str, _Computation], caller: _Computation, loop: _Instruction) -> int:
    """Of a loop that counts up to a constant; 1 for any other."""
    condition, body = (computations[loop.attribute(part)] for part in ("condition", "body"))
    if condition[""].opcode != "compare" or condition[""].attribute("direction") != "LT":
        return 1
    counter, limit = (_through_copies(condition, name) for name in condition[""].operands)
    start = caller[loop.operands[0]]
    if counter.opcode != "get-tuple-element" or limit.opcode != "constant" or start.opcode != "tuple":
        return 1
    index = int(counter.attribute("index"))
    first, step = _constant_part(caller, start.operands[index]), _constant_part(body, body[""].operands[index])
    return max(math.ceil((int(limit.rest.partition(")")[0]) - first) / (step or 1)), 0)


def _through_copies(computation: _Computation, name: str) -> _Instruction:
    instruction = computation[name]
    return _through_copies(computation, instruction.operands[0]) if instruction.opcode == "copy" else instruction


def _constant_part(computation: _Computation, name: str) -> int:
    instruction = _through_copies(computation, name)
    if instruction.opcode == "add":
        return sum(_constant_part(computation, operand) for operand in instruction.operands)
    return int(instruction.rest.partition(")")[0]) if instruction.opcode == "constant" else 0
