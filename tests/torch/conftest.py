import pytest

pytest.importorskip("torch")


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Eight gloo ranks on loopback."""
    from tests.torch.helpers import Job

    job = Job(8, "gloo", tmp_path_factory.mktemp("gloo"))
    yield job
    job.stop()


@pytest.fixture(scope="session")
def small_job(tmp_path_factory):
    """Four of them."""
    from tests.torch.helpers import Job

    job = Job(4, "gloo", tmp_path_factory.mktemp("gloo"))
    yield job
    job.stop()
