"""What the operator is told of a call. test_saved_programs.py loads whole programs."""

import pytest
import torch

import portakern as pk
from portakern._libraries.torch.encoding import FORMAT

X = torch.ones(1, 2, 3, 4)


class Attend(torch.nn.Module):
    def forward(self, x):
        return pk.attention(x, x, x, window=(1, 0), softcap=2.0)


def operator_of(program):
    (node,) = (x for x in program.graph.nodes if "portakern" in str(x.target))
    return node


def test_a_program_holds_a_format_and_the_names_of_the_fields_that_are_set():
    _, ints, floats, spelling, _ = operator_of(torch.export.export(Attend(), (X,))).args
    assert spelling == (
        "format=2 AttentionCall q=tensor k=tensor v=tensor scale=float softcap=float "
        "behind=int ahead=int return_lse=True"
    )
    assert (ints, floats) == ([1, 0], [0.5, 2.0])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (f"format={FORMAT}", f"format={FORMAT + 1}", f"format {FORMAT + 1}"),
        ("AttentionCall", "TeleportCall", "the operation TeleportCall"),
        ("softcap", "hardcap", "the option hardcap"),
    ],
)
def test_a_program_from_a_later_release_gets_a_clear_error(tmp_path, old, new, named):
    program = torch.export.export(Attend(), (X,))
    node = operator_of(program)
    node.update_arg(3, node.args[3].replace(old, new))
    torch.export.save(program, tmp_path / "later.pt2")
    with pytest.raises(ValueError, match=f"later portakern .*uses {named}.*upgrade"):
        torch.export.load(tmp_path / "later.pt2").module()(X)
