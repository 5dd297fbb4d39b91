"""A `.zarr` output, which workers fill block by block, and which a later run can finish.

A run claims the next generation (see `layout`) by creating `draft-N/job.json`. It writes its chunks
under names that no reader knows yet, and publishes them by replacing the root's `zarr.json`, if
that is still what the run found at its start. Only then does it remove the old result.
"""

import json
import re
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import product
from pathlib import PurePosixPath
from typing import Any

from dtopk.core import boxes
from dtopk.core.boxes import Box
from dtopk.io.formats.results import UNFINISHED
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.stores import kept_state, layout
from dtopk.jobs.stores.draft import Draft
from dtopk.jobs.stores.folders import Folder, blamed
from dtopk.jobs.stores.kept_state import KeptState, Published
from dtopk.jobs.stores.replacement import strays_in

FORMAT_VERSION = 3
# The root until there is a result. Zarr's readers must refuse a field that they do not know.
_NO_RESULT = layout.group_file({}, **{UNFINISHED: {"must_understand": True}})
# What a job's record says of its shards, and so may change as more of them come.
_OF_SHARDS = {"inputs", "concat_axis", "query_shards", "exclude_shards"}
_DELETED_AT_ONCE = 1000
_OWNER = re.compile(r"(draft|finished)-\w+/owner")
_OVERTAKEN = "another run is writing it, or has just done so"


class Store:
    draft: Draft | None = None  # None until `begin`, and if `resume` finds the job complete
    earlier: tuple[Published, dict[str, Any]] | None = None  # the result to append to, and its job

    def __init__(self, folder: Folder, job: dict[str, Any], contents: Contents) -> None:
        self._folder, self._job, self._contents = folder, job, contents
        with blamed(folder):
            self._root, self._files = folder.read("zarr.json"), folder.files()
            self._record: dict[str, Any] = {}
            self._arrays: dict[str, layout.Metadata] = {}
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # it is not ours
                self._arrays = layout.arrays_in(root := json.loads(self._root or ""))
                self._record = dict(root["attributes"]["dtopk"])
            is_current = self._record.get("format_version") == FORMAT_VERSION
            if is_current and self._record.get("generation") == _newest_draft(self._files):
                self._tidy(self._files)  # for a run that was killed just after it had published

    def resume(
        self,
        matches: Callable[[Any], bool],
        against_growth: Callable[[Any], str | None],
        append: bool,
    ) -> bool:
        """Takes up what the same job has left, and says whether there was any.

        `matches` says whether a record of the inputs still holds. `against_growth` says why this
        job is not a recorded one with more shards, if it is not.
        """
        with blamed(self._folder):
            result, unfinished = self._record, self._unfinished()
            if unfinished and not (problem := _objection(unfinished, self._job, matches)):
                if append and result.get("complete"):
                    self._append_to(result, against_growth)
                self._take(unfinished)
                return True
            if result.get("complete"):
                if not (problem := _objection(result, self._job, matches) or self._loss()):
                    return True
            elif result and not unfinished:
                problem = _objection(result, self._job, matches)
            elif not unfinished:
                problem = None if self._is_vacant else "is not a result of dtopk"
            recorded = result if result.get("complete") else unfinished or result
            if problem and recorded:
                refusal = self._append_to(recorded, against_growth)
                if append:
                    problem = refusal
                elif self.earlier:
                    problem += "; pass --append to add the new shards"
        if problem:
            remedy = ", or" if self.earlier else "; pass"
            raise FileExistsError(f"{self._folder} {problem}{remedy} --overwrite to replace it")
        return False

    def begin(self, chunks: Iterable[int]) -> None:
        """Starts a new result, whose blocks have the shape `chunks`."""
        with blamed(self._folder):
            if self._files == {""}:  # a file is in the folder's place
                self._folder.delete([self._files.pop()])
            if strays := strays_in(self._files):
                raise FileExistsError(f"it holds {min(strays)}, which is not part of a Zarr store")
            published = -1 if self._is_vacant else self._record.get("generation", 0)
            if self._is_vacant and not self._root:
                self._swap("zarr.json", None, _NO_RESULT)
                self._root = _NO_RESULT
            first = max(published, _newest_draft(self._files)) + 1
            old = self._arrays.values() or self._old_arrays().values()
            generation = layout.free_generation(first, old, len(self._contents.shape))
            record = {"format_version": FORMAT_VERSION, "job": self._job, "chunks": list(chunks)}
            record |= {"generation": generation, "progress": f"draft-{generation}"}
            self._take(record | {"state": kept_state.index_for(self._contents)})

    def blocks(self) -> list[Box]:
        """All blocks of the result, as boxes along its axes."""
        shape, name = self._contents.shape, self._contents.names[0]
        steps = layout.chunk_shape((self.draft.fields if self.draft else self._arrays)[name])
        return boxes.cut(boxes.whole(shape), boxes.even_grid(shape, steps)) if all(shape) else []

    def missing(self) -> list[Box]:
        if not (draft := self.draft):
            return []
        chunks = [layout.chunk_files(*field) for field in draft.fields.items()]
        return [
            box
            for block, box in zip(chunks[0], self.blocks(), strict=True)
            if not self._files.issuperset([draft.marker(block), *(c[block] for c in chunks)])
        ]

    def finish(self) -> None:
        if not (draft := self.draft):
            return
        with blamed(self._folder):
            draft.check()
            final = layout.completed(self._contents, self._layout, self._folder.read)
            for file, data in final.chunks.items():
                draft.put(file, data)
            files = self._folder.files()
            draft.check()
            if _newest_draft(files) != self._generation:
                raise FileExistsError(_OVERTAKEN)
            if lost := _chunks_of(draft.fields | final.arrays) - files:
                raise FileNotFoundError(f"it has lost {min(lost)}; run the command again")
            record = {"format_version": FORMAT_VERSION, "job": self._job, "complete": True}
            record |= {"generation": self._generation, "arrays": list(final.arrays)}
            record |= {"state": draft.state.index} if draft.state.index else {}
            self._swap("zarr.json", self._root, final.root(record))
            self._arrays, self._record = final.arrays, record
            self._tidy(files)

    @property
    def _is_vacant(self) -> bool:
        is_empty = all(re.fullmatch(r"\.zarr\.json\.\w+\.partial", file) for file in self._files)
        return self._root == _NO_RESULT or (is_empty and not self._root)

    def _unfinished(self) -> dict[str, Any] | None:
        """The record of the newest job that has not published its result."""
        published = self._record.get("generation", 0) if self._record.get("complete") else -1
        if (generation := _newest_draft(self._files)) > published:
            if not (record := self._folder.read(f"draft-{generation}/job.json")):
                raise FileExistsError(_OVERTAKEN)
            return dict(json.loads(record))
        # Versions 1 and 2 keep that record in the root, and the shape of a block in the arrays.
        progress = PurePosixPath(self._record.get("progress", "")).name
        if published >= 0 or not any(re.fullmatch(rf"{progress}/[\d.]+", f) for f in self._files):
            return None
        old, names = self._old_arrays(), self._contents.names
        new = layout.lay_out(self._contents, self._contents.shape, 0).arrays
        aspects = product(names, ("data_type", "attributes"))
        if any(old.get(name, {}).get(key) != new[name][key] for name, key in aspects):
            return None  # its blocks were encoded in another way
        chunks = layout.chunk_shape(old[names[0]])
        return self._record | {"chunks": chunks, "generation": 0, "progress": progress}

    def _append_to(
        self, record: dict[str, Any], against_growth: Callable[[Any], str | None]
    ) -> str | None:
        """Sets `earlier`, or says why not. A job with fewer shards that never ended starts over."""
        if problem := _objection(record, self._job, lambda inputs: True, _OF_SHARDS):
            return problem
        if reason := against_growth(record["job"]):
            return f"cannot be appended to, as {reason}"
        if not record.get("complete"):
            return None
        if problem := self._loss():
            return problem
        # A store from before there were hidden arrays will do wherever none is needed.
        index = record.get("state") or kept_state.index_for(self._contents)
        hidden = kept_state.hidden_arrays(record.get("state", {}), self._arrays)
        arrays, spec = self._arrays | hidden, self._contents.spec
        if not index or any(entry["array"] not in arrays for entry in index.values()):
            return (
                "cannot be appended to, as the release that wrote it did not keep what that needs"
            )
        if lost := _chunks_of(hidden) - self._files:
            return f"has lost {min(lost)}"
        arrays = {n: a for n, a in arrays.items() if n in hidden or n in self._contents.names}
        published = Published(self._folder, arrays, KeptState.of(spec, index))
        self.earlier = (published, record["job"]) if all(published.shape) else None
        return None

    def _take(self, record: dict[str, Any]) -> None:
        """Makes the draft that `record` describes this run's own, so that other runs stop."""
        self._generation = generation = record["generation"]
        self._layout = layout.lay_out(self._contents, record["chunks"], generation)
        if (file := f"draft-{generation}/job.json") not in self._files:
            self._swap(file, None, layout.json_file(record | {"job": self._job}))
        if self._folder.read("zarr.json") != self._root:  # this generation may be the result by now
            raise FileExistsError(_OVERTAKEN)
        fields = {name: self._layout.arrays[name] for name in self._contents.names}
        state = KeptState.of(self._contents.spec, record.get("state", {}))
        fields |= kept_state.hidden_arrays(state.index, fields)
        name, owner = PurePosixPath(record["progress"]).name, uuid.uuid4().hex.encode()
        self.draft = Draft(self._folder, name, owner, fields, state)
        self._folder.delete(list(filter(_OWNER.fullmatch, self._files)))
        self.draft.claim()

    def _swap(self, file: str, old: bytes | None, new: bytes) -> None:
        if not self._folder.swap(file, old, new):
            raise FileExistsError(_OVERTAKEN)

    def _old_arrays(self) -> dict[str, layout.Metadata]:
        """The fields in a store of version 1 or 2, whose root need not describe them."""
        names = self._contents.names if self._record else []
        found = {name: self._folder.read(f"{name}/zarr.json") for name in names}
        return {name: json.loads(data) for name, data in found.items() if data}

    def _loss(self) -> str | None:
        self._arrays = self._arrays or self._old_arrays()
        names = self._record.get("arrays", self._contents.names)
        arrays = {name: array for name, array in self._arrays.items() if name in names}
        lost = ({f"{name}/zarr.json" for name in names} | _chunks_of(arrays)) - self._files
        return f"has lost {min(lost)}" if lost else None

    def _tidy(self, files: set[str]) -> None:
        """Brings the folder in line with the root. Until that is done, the draft stays."""
        folder, draft = self._folder, f"draft-{_newest_draft(files)}/job.json"
        wanted = {f"{name}/zarr.json": layout.json_file(a) for name, a in self._arrays.items()}
        right = {file for file in files & wanted.keys() if folder.read(file) == wanted[file]}
        # Whoever opens the arrays one by one must never get an old one together with a new one.
        folder.delete(files & wanted.keys() - right)
        for file in wanted.keys() - right:
            folder.swap(file, None, wanted[file])
        hidden = kept_state.hidden_arrays(self._record.get("state", {}), self._arrays)
        kept = {"zarr.json", *wanted, *_chunks_of(self._arrays | hidden), *strays_in(files)}
        old = list(files - kept - {draft})
        for start in range(0, len(old), _DELETED_AT_ONCE):
            if not folder.read(draft):  # a later run has done the rest, and may reuse the names
                break
            folder.delete(old[start : start + _DELETED_AT_ONCE])
        folder.delete([draft])
        self._files = files & kept | wanted.keys()


def _newest_draft(files: Iterable[str]) -> int:
    matches = (re.fullmatch(r"draft-(\d+)/job\.json", file) for file in files)
    return max((int(match[1]) for match in matches if match), default=-1)


def _chunks_of(arrays: dict[str, layout.Metadata]) -> set[str]:
    return {file for array in arrays.items() for file in layout.chunk_files(*array).values()}


def _objection(
    record: dict[str, Any],
    job: dict[str, Any],
    matches: Callable[[Any], bool],
    ignored: Collection[str] = ("inputs",),
) -> str | None:
    """Why `job` cannot go on with what `record` describes."""
    if (version := record.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        return f"has format version {version}, which needs a later dtopk"
    for name in job | record["job"]:
        if name not in ignored and (was := record["job"].get(name)) != (now := job.get(name)):
            return f"belongs to another job ({name} was {was}, and is now {now})"
    if not matches(record["job"]["inputs"]):
        return "belongs to another job (its input was different, or has changed since)"
    return None
