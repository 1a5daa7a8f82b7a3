import pytest

from codebrim_tools.training.darknet.log import TrainingLog


@pytest.mark.parametrize("line", ["{}: 2.5, 2.0 avg loss, 0.001 rate\n", "{}: loss=2.5, avg loss=2.0, rate=0.001\n"])
def test_an_overlong_iteration_number_is_skipped(line):
    (log := TrainingLog()).feed(line.format(7) + line.format("9" * 5000))
    assert (log.losses, log.failure) == ({7: 2.0}, None)
