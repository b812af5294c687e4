import ast
from pathlib import Path

from lcm.cost import reasons
from tests.samples import sample_cost

SMALL = "The optimizer's states are bfloat16."
UNLISTED = "Padded positions are counted."
NEW_GPU = "The model has few or no measurements of matmuls on the L4, and scales from other devices."
MISREAD = "The config names no dtype, so lcm took float32."
WIDE = "The interval is ±34%, and the tolerance is ±20%."
FORMULA = "No data backs the time of aten.fft: it is a formula."
TOO_LARGE = "It does not fit: it needs 128 GiB, of 23.5 GiB."
ALL = (SMALL, UNLISTED, NEW_GPU, MISREAD, WIDE, FORMULA, TOO_LARGE)


def test_each_pressing_topic_comes_once_before_the_rest():
    assert reasons.ranked(ALL) == [TOO_LARGE, FORMULA, MISREAD, WIDE, NEW_GPU, UNLISTED, SMALL]


def test_the_text_has_two_reasons_and_says_how_to_see_the_rest():
    cost = sample_cost(reasons=ALL[:-1])
    hint = "print(cost.to_text(verbose=True)) shows 4 more notes."
    assert str(cost).endswith(f"Notes\n  - {FORMULA}\n  - {MISREAD}\n  {hint}")
    assert all(reason in cost.to_text(verbose=True) for reason in ALL[:-1])
    assert cost.to_dict()["reasons"] == list(ALL[:-1])


def test_each_phrase_is_still_one_that_lcm_says():
    """A sentence that is reworded would quietly lose its rank."""
    own = Path(reasons.__file__)
    trees = (ast.parse(path.read_bytes()) for path in own.parents[1].rglob("*.py") if path != own)
    said = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant
    )
    phrases = [*sum(reasons.PRESSING.values(), ()), *reasons.WIDENING, *reasons.SMALL]
    assert [phrase for phrase in phrases if phrase not in said] == []
