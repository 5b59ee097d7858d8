"""What the model rejects. The docs' Neuron page lists the same nine rules."""

import enum


class Rule(enum.Enum):
    TYPES = "ranks, partitions, dtypes and results"
    VIEWS = "views and start partitions"
    MEMORY = "operands in the right memory"
    OPERANDS = "matching operands and known operators"
    UNWRITTEN = "nothing read before it is written"
    MATMUL = "matrix products"
    RANGES = "values within an instruction's range"
    CAPACITY = "SBUF and PSUM capacity"
    CAUTION = "only what AWS's own kernels do"


class RuleError(Exception):
    """A kernel did what NKI forbids, or what it leaves unspecified."""

    def __init__(self, rule, message):
        super().__init__(f"{message} (rule: {rule.value})")
        self.rule = rule


def require(condition, rule, message):
    if not condition:
        raise RuleError(rule, message)
