import pytest

from sslrun.errors import UserError
from sslrun.launch.environment import Place, meeting_point
from tests.support.commands import refused


@pytest.mark.parametrize("port", ["", "tcp://127.0.0.1:23456", "70000"])
@pytest.mark.parametrize("launcher", ["MASTER_ADDR", "SLURM_STEP_ID"])
def test_a_master_port_that_is_no_port_is_named(monkeypatch, launcher, port):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in {launcher: "0", "SLURM_JOB_ID": "1", "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"MASTER_PORT=.* is not a port"):
        meeting_point(Place(0, 2, 0, 2))


@pytest.mark.parametrize("variable", ["RANK", "WORLD_SIZE", "LOCAL_RANK"])
def test_a_rank_that_is_no_number_is_named(variable):
    assert f"error: {variable}='' is not a number" in refused(env={"RANK": "0", "WORLD_SIZE": "1", variable: ""})
