"""What a function's instructions show without being run."""

import dis
import functools
import types

from autodiff import marks

# An op with valid shapes and dtypes raises none of these, whatever its inputs' values.
_NOT_FROM_VALUES = (NotImplementedError, AttributeError, ImportError, KeyError, TypeError, StopIteration, OSError)
_ENDS = ("RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


@functools.lru_cache(maxsize=4096)
def instructions(code: types.CodeType) -> dict[int, list[dis.Instruction]]:
    """For each offset, the instruction that runs there and the two after it."""
    every = list(dis.get_instructions(code))
    real = [instruction for instruction in every if instruction.opname not in ("EXTENDED_ARG", "NOP")]
    offsets, at = {}, 0
    for instruction in every:
        offsets[instruction.offset] = real[at : at + 3]
        at += at < len(real) and real[at] is instruction
    return offsets


def _is_unrelated(kind: object) -> bool:
    """Whether a class of exceptions is none of those that a built-in op raises because of values."""
    if not isinstance(kind, type):
        return False
    is_foreign = not marks.is_library(marks.namespace_of(kind)) and kind.__module__.split(".")[0] not in (
        "builtins",
        "numpy",
        "scipy",
        "cupy",
    )
    return kind in _NOT_FROM_VALUES or is_foreign


def _handles(frame: types.FrameType, offset: int, is_built_in: bool) -> bool:
    """Whether the handler at an offset may do more with an op's error than a `finally` does, and pass it on."""
    steps, waiting, seen = instructions(frame.f_code), [offset], set()
    while waiting:
        if (offset := waiting.pop()) in seen:
            continue
        seen.add(offset)
        now, *following = steps[offset]
        names_class = is_built_in and now.opname == "LOAD_GLOBAL" and following[0].opname == "CHECK_EXC_MATCH"
        if names_class and _is_unrelated(frame.f_globals.get(now.argval, frame.f_builtins.get(now.argval))):
            waiting.append(following[1].argval)  # the next clause
            continue
        if now.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "POP_EXCEPT", "RAISE_VARARGS"):
            return True
        waiting += [now.argval] if now.opcode in dis.hasjrel else []
        waiting += [step.offset for step in following[:1] if now.opname not in _ENDS]
    return False


def may_catch(frame: types.FrameType, is_built_in: bool) -> bool:
    """Whether a frame is inside a `try` that may handle the error of an op: a built-in one, or else a user's."""
    entries, offset = dis.Bytecode(frame.f_code).exception_entries, frame.f_lasti  # type: ignore[attr-defined]
    # Each handler leads to the one around it.
    for _ in entries:
        entry = next((entry for entry in entries if entry.start <= offset < entry.end), None)
        if entry is None:
            break
        offset = entry.target
        first, second, *_ = instructions(frame.f_code)[offset]
        is_try = first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START"
        if is_try and _handles(frame, offset, is_built_in):
            return True
    return False


def names_assigned_by(code: types.CodeType) -> set[str]:
    """The attributes, globals and nonlocal variables that a function assigns, on any of its paths."""
    return {
        step.argval
        for step, *_ in filter(None, instructions(code).values())
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL")
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    }
