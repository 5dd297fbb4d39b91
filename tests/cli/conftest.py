from tests.jobs.conftest import interrupt, small_job

__all__ = ["interrupt", "small_job"]
