import pytest

from codebrim_tools.training import tuning


@pytest.fixture(scope="module")
def skip_correction_trials():
    """Measuring the image corrections takes a third of a short run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "_measure_degraded_gain", lambda *_: 0.0)
        yield
