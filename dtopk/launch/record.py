"""The file in a cluster's folder that says where its scheduler is, and holds its keys."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

from distributed import Security

from dtopk.launch.keys import security_of

FORMAT_VERSION = 1
FILE_NAME = "cluster.json"


@dataclass(frozen=True)
class Record:
    address: str
    hostname: str  # of the machine that runs the scheduler
    certificate: str = field(repr=False)
    key: str = field(repr=False)

    @classmethod
    def load(cls, folder: Path) -> "Record":
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            if (version := fields.pop("format_version")) == FORMAT_VERSION:
                return cls(**fields)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"no cluster is up in {folder}; start one with `dtopk cluster up`"
            ) from None
        except OSError as error:
            raise OSError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a file that `dtopk cluster up` wrote") from error
        raise ValueError(
            f"{path} has format version {version}, but this dtopk reads {FORMAT_VERSION}"
        )

    def publish(self, folder: Path) -> None:
        """Makes the file appear whole, readable by its owner alone, and never over another."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder) as draft:
            json.dump({"format_version": FORMAT_VERSION} | asdict(self), draft, indent=2)
            draft.flush()
            try:
                os.link(draft.name, folder / FILE_NAME)
            except FileExistsError:
                raise FileExistsError(f"another cluster has just come up in {folder}") from None

    def is_in(self, folder: Path) -> bool:
        try:
            return self == Record.load(folder)
        except FileNotFoundError:
            return False

    def withdraw(self, folder: Path) -> None:
        if self.is_in(folder):
            (folder / FILE_NAME).unlink(missing_ok=True)

    @property
    def security(self) -> Security:
        return security_of(self.certificate, self.key)
