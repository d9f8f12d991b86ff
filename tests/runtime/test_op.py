import numpy as np
import pytest

import shadegrad as sg
from shadegrad.custom import Op


class Blank(Op):
    """Takes any option, and runs no kernel."""

    name = "blank"

    def plan(self, planner, x, option):
        return x


@pytest.mark.parametrize("option", [[1], ([1],), (np.ones(1),), (1, (2, {}))], ids=str)
def test_an_option_that_could_change_is_refused(option):
    with pytest.raises(sg.ArgumentTypeError, match=r"blank: option is .*; an option is a number"):
        Blank().run({"x": np.ones(2)}, option=option)


def test_options_may_be_nested_tuples():
    assert Blank().run({"x": np.ones(2)}, option=(np.int64(1), (2.0, "a", None))).shape == (2,)


def test_a_wrong_name_is_told_from_a_missing_tensor():
    with pytest.raises(sg.ArgumentTypeError, match=r"blank: got an unexpected keyword argument 'dim'$"):
        Blank().run({"x": np.ones(2)}, option=0, dim=0)
    with pytest.raises(sg.ArgumentTypeError, match=r"blank: .* 'x'; a tensor cannot be None"):
        Blank().run({"x": None}, option=0)
