"""An unfinished result, as the workers that write its blocks know it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dtopk.arrays import Array
from dtopk.core.boxes import Block, Box
from dtopk.jobs.spec import Result
from dtopk.jobs.stores import layout
from dtopk.jobs.stores.folders import Folder, blamed
from dtopk.jobs.stores.kept_state import KeptState


@dataclass(frozen=True)
class Draft:
    """The job's record can be large, and stays with the client."""

    folder: Folder
    name: str  # of the subfolder that tells how far the job has come, and goes when it ends
    owner: bytes  # a random name of this run
    fields: dict[str, layout.Metadata]  # with the hidden arrays of `state`
    state: KeptState

    def deliver(
        self, box: Box, encode: Callable[[Result], dict[str, Array]], result: Result
    ) -> None:
        """Stores `result`, which has its residue, and whose outputs `encode` turns into fields."""
        self.write(box, encode(result[: self.state.count]) | self.state.hidden_blocks(result))

    def write(self, box: Box, arrays: Mapping[str, Array]) -> None:
        """Stores the blocks that make up `box`, which runs along all axes of the output."""
        with blamed(self.folder):
            self.check()
            for name, array in arrays.items():
                for file, data in layout.encode(name, self.fields[name], box, array).items():
                    self.put(file, data)
            self.check()
            for block in layout.chunk_files(name, self.fields[name], box):
                self.folder.write(self.marker(block), b"")

    def put(self, file: str, data: bytes) -> None:
        """Replaces only what was there while this run owned the draft, so no later run's chunk."""
        found = None
        while not self.folder.swap(file, found, data):
            found = self.folder.read(file)
            self.check()

    def marker(self, block: Block) -> str:
        """The empty file that says that all chunks of `block` are stored."""
        return f"{self.name}/{'.'.join(map(str, block)) or 0}"

    def claim(self) -> None:
        self.folder.write(f"{self.name}/owner", self.owner)

    def check(self) -> None:
        if self.folder.read(f"{self.name}/owner") != self.owner:
            raise FileExistsError(
                "another run has taken it over, or a worker does not share its folder"
            )

    def forget(self) -> None:
        """Makes no block count as finished, and stops the tasks that still run."""
        with blamed(self.folder):
            self.check()
            self.folder.delete([f"{self.name}/owner"])
            ours = (file for file in self.folder.files() if file.startswith(f"{self.name}/"))
            self.folder.delete([file for file in ours if not file.endswith("/job.json")])
