from tests.jobs.conftest import small_job

__all__ = ["small_job"]
