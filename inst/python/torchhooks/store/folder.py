"""The activation store: Parquet parts and a manifest. The format is in docs/formats.md."""

import glob
import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import StoreError
from ..utils.files import IN_USE, remove_drafts, write_whole
from ..utils.interrupts import checkpoint
from ..utils.packages import floors, missing, require
from ..utils.rows import is_padding, padding_value
from ..utils.tensors import borrow
from ..values.results import Activations
from ..values.tokens import NUMBERS, TokenColumns, text_columns

FORMAT, VERSION = "torchhooks-activations", 2
MANIFEST = "_manifest.json"  # Arrow skips files that start with an underscore or a dot
ROW, NAME, ERROR = ".row", ".name", ".error"  # no layer's name starts with a dot

_PATHS = "torchhooks.paths"
_PART_BYTES = 32_000_000
_PART_ROWS = (32, 4096)
_PARTS_AIMED_AT = 64
_WRITE_OPTIONS = {
    "compression": "none",  # activations hardly compress
    "use_dictionary": False,
    "write_statistics": [ROW],
}


def import_parquet() -> tuple[ModuleType, ModuleType]:
    """Return the modules pyarrow and pyarrow.parquet, or raise if they are missing or too old."""
    arrow = require("pyarrow")
    if int(arrow.__version__.partition(".")[0]) < int(floors()["pyarrow"]):
        raise missing(f"Stores need a newer pyarrow than {arrow.__version__}.", "pyarrow")
    return arrow, require("pyarrow.parquet")


def digest(pieces: Iterable[bytes | memoryview]) -> str:
    """Return a hash of the pieces, as 32 hexadecimal digits."""
    hasher = hashlib.sha256()
    for piece in pieces:
        checkpoint()
        hasher.update(piece)
    return hasher.hexdigest()[:32]


def _rows_per_part(rows: int, row_bytes: int) -> int:
    """Choose a size that gives enough parts to share among workers, each fitting in memory."""
    fewest, most = _PART_ROWS
    wanted = min(max(math.ceil(rows / _PARTS_AIMED_AT), fewest), most)
    return max(1, min(wanted, _PART_BYTES // max(row_bytes, 1)))


class Store:
    """A folder of activations, whose rows are split into parts of one Parquet file each.

    A part is identified by the range of its rows. Opening a store reads only its manifest.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["format"] != FORMAT:
                raise ValueError("its manifest is another program's")
            version = manifest["version"]
            if version > VERSION:
                raise ValueError(f"it has format version {version}; update torchhooks")
            self.rows: int = manifest["rows"]
            self.rows_per_part: int = manifest["rows_per_part"]
            self.layers: list[str] = manifest["layers"]
            self.version: int = version
            self.identity, self.check = manifest["identity"], manifest["check"]
            self.precision: str | None = manifest.get("precision")
            self.device: str | None = manifest.get("device")
            axes = manifest.get("axes", {})
            self.axes = {layer: tuple(names) for layer, names in axes.items()}
            self.own_tokens: list[str] = manifest.get("own_tokens", [])
            self.patch_grids: dict[str, list[int]] = manifest.get("patch_grids", {})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"Cannot read '{path}' as an activation store: {error}") from error

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / MANIFEST).exists()

    @classmethod
    def open_for_writing(
        cls, path: Path, rows: int, sample: Activations, provenance: dict[str, Any]
    ) -> "Store":
        """Start a store for layers like `sample`'s, or open the one that is there.

        `provenance` holds the manifest's fields that say what the store was made from.
        """
        # Listed first, since another shard writes its manifest before any part.
        occupied = path.is_file() or bool(glob.glob("*", root_dir=path))
        if not cls.exists(path):
            if occupied:
                raise StoreError(f"'{path}' is neither an empty folder nor an activation store.")
            row_bytes = sum(value[0].nbytes for value in sample.values())
            manifest = {
                "format": FORMAT,
                "version": VERSION,
                "rows": rows,
                "rows_per_part": _rows_per_part(rows, row_bytes),
                "layers": list(sample),
                **provenance,
                "axes": sample.axis_names or {},
                "own_tokens": list(sample.own_tokens),
                "patch_grids": sample.patch_grids or {},
            }
            text = json.dumps(manifest, indent=2).encode()
            with suppress(FileExistsError):  # another shard was first
                write_whole(path / MANIFEST, lambda file: file.write(text), overwrite=False)
        return cls(path)

    def made_otherwise(self, what: str) -> StoreError:
        """Return the error for a store that was made with another `what`, such as "model"."""
        return StoreError(
            f"The store at '{self.path}' was made with another {what}. Choose a new `path`, or "
            "delete that folder."
        )

    def check_identity(self, identity: dict[str, str]) -> None:
        """Raise unless the manifest has the same hashes as `identity`."""
        different = [what for what, hashed in identity.items() if self.identity.get(what) != hashed]
        if different:
            raise self.made_otherwise(" and ".join(different))

    def tidy(self) -> None:
        """Delete the unfinished files that killed writers left."""
        for pattern in (MANIFEST, "part-*.parquet", "_tokens-*.parquet"):
            remove_drafts(self.path, pattern)

    def parts(self) -> list[range]:
        starts = range(0, self.rows, self.rows_per_part)
        return [range(start, min(start + self.rows_per_part, self.rows)) for start in starts]

    def file_of(self, part: range) -> Path:
        return self.path / f"part-{part.start + 1:012d}-{part.stop:012d}.parquet"

    def has(self, part: range) -> bool:
        return self.file_of(part).exists()

    def _tokens_file(self, part: range) -> Path:
        return self.path / self.file_of(part).name.replace("part", "_tokens")

    def write(
        self,
        part: range,
        values: Mapping[str, Tensor],
        names: Sequence[str] | None,
        tokens: TokenColumns | None,
        skipped: Mapping[int, str] | None = None,
        files: str | None = None,
        paths: Sequence[str] | None = None,
    ) -> None:
        """Write one part, whose file appears whole or not at all.

        Args:
            part: The part's rows.
            values: A tensor of [row, ...] for each layer.
            names: The rows' names.
            tokens: The rows' tokens, with the rows numbered within the part.
            skipped: The reason for each row that could not be read, by its number in the store.
            files: The digest of the files of the rows that could be read.
            paths: The rows' picture files.
        """
        checkpoint()
        arrow = import_parquet()[0]
        if tokens is not None:  # first, as a part's own file says that it is finished
            _write_table(self._tokens_file(part), _token_table(tokens, part.start), {})
        columns = {ROW: arrow.array(np.arange(part.start + 1, part.stop + 1))}
        if names:
            columns[NAME] = arrow.array(names, arrow.string())
        if skipped is not None:
            columns[ERROR] = arrow.array([skipped.get(row) for row in part], arrow.string())
        for layer, value in values.items():
            flat = value.to(padding_value(value.dtype).dtype).reshape(-1)
            numbers = arrow.array(flat.numpy(), mask=is_padding(flat).numpy())
            offsets = np.arange(len(part) + 1, dtype=np.int32) * value[0].numel()
            columns[layer] = arrow.ListArray.from_arrays(offsets, numbers)
        shapes = {layer: list(value.shape[1:]) for layer, value in values.items()}
        metadata = {"torchhooks.shapes": json.dumps(shapes), "torchhooks.files": files or ""}
        if paths:
            metadata[_PATHS] = json.dumps(paths)
        table = arrow.table(columns, metadata=metadata)
        _write_table(self.file_of(part), table, _WRITE_OPTIONS)

    def _unreadable(self, part: range, file: Path, error: Exception) -> StoreError:
        if isinstance(error, PermissionError):  # so it must not be deleted
            return StoreError(f"Could not open '{file}'. {IN_USE}")
        which = "it" if file == self.file_of(part) else f"'{self.file_of(part).name}'"
        return StoreError(
            f"'{file}' is damaged ({error}). Delete {which}, and run the extraction again to "
            "rewrite it."
        )

    def read_tokens(self, part: range) -> TokenColumns | None:
        """Return the part's tokens, if it has any, with the rows numbered within the part."""
        arrow, parquet = import_parquet()
        if not (path := self._tokens_file(part)).exists():
            return None
        try:
            with parquet.ParquetFile(path, page_checksum_verification=True) as file:
                table = file.read()
            columns = {
                name: torch.tensor(table[name].fill_null(shift - 1).to_numpy()) - shift
                for name, shift in _shifts(part.start).items()
            }
            texts = (name for name in table.column_names if name not in columns)
            return columns | {name: table[name].to_pylist() for name in texts}
        except (OSError, arrow.ArrowException, KeyError) as error:
            raise self._unreadable(part, path, error) from error

    def read_origin(self, part: range) -> tuple[dict[int, str], str]:
        """Return the part's skipped rows with reasons, and the digest of the others' files."""
        arrow, parquet = import_parquet()
        try:
            with parquet.ParquetFile(self.file_of(part), page_checksum_verification=True) as file:
                schema = file.schema_arrow
                reasons = []
                if ERROR in schema.names:
                    table = file.reader.read_all([schema.get_field_index(ERROR)])
                    reasons = table[ERROR].to_pylist()
        except (OSError, arrow.ArrowException) as error:
            raise self._unreadable(part, self.file_of(part), error) from error
        skipped = {row: reason for row, reason in zip(part, reasons, strict=False) if reason}
        return skipped, (schema.metadata or {}).get(b"torchhooks.files", b"").decode()

    def paths(self, part: range) -> list[str] | None:
        """Return the paths of the part's pictures, if it was made from files."""
        metadata = import_parquet()[1].read_schema(self.file_of(part)).metadata
        paths: list[str] | None = json.loads(metadata.get(_PATHS.encode(), "null"))
        return paths

    def skipped(self, part: range) -> dict[int, str]:
        return self.read_origin(part)[0]

    def read(self, part: range, layers: list[str]) -> tuple[dict[str, Tensor], list[str] | None]:
        """Return the part's values for some layers, and its rows' names if it has any."""
        checkpoint()
        arrow, parquet = import_parquet()
        try:
            with parquet.ParquetFile(self.file_of(part), page_checksum_verification=True) as file:
                schema = file.schema_arrow  # built anew at each access
                has_names = NAME in schema.names
                shapes = json.loads(schema.metadata[b"torchhooks.shapes"])
                columns = [NAME, *layers] if has_names else layers
                # Ask by position, as Parquet would read the dots in a name as a path.
                indices = [schema.get_field_index(name) for name in columns]
                table = file.reader.read_all(column_indices=indices)
            values = {n: _tensor(table[n]).reshape(len(part), *shapes[n]) for n in layers}
        except (OSError, arrow.ArrowException, KeyError, TypeError, RuntimeError) as error:
            raise self._unreadable(part, self.file_of(part), error) from error
        return values, table[NAME].to_pylist() if has_names else None


def _write_table(file: Path, table: Any, options: dict[str, Any]) -> None:
    write = partial(import_parquet()[1].write_table, table, write_page_checksum=True, **options)
    write_whole(file, write)


def _shifts(first_row: int) -> dict[str, int]:
    """Return what to add to each column of a token table to get the numbers that are stored.

    A store counts from 1, so its `end`, which is not shifted, is a token's last character.
    """
    return dict.fromkeys(NUMBERS, 1) | {"row": first_row + 1, "id": 0, "end": 0}


def _token_table(tokens: TokenColumns, first_row: int) -> Any:
    arrow = import_parquet()[0]
    columns = {
        name: arrow.array((tokens[name] + shift).numpy(), mask=(tokens[name] < 0).numpy())
        for name, shift in _shifts(first_row).items()
    }
    texts = {name: arrow.array(tokens[name], arrow.string()) for name in text_columns(tokens)}
    return arrow.table(columns | texts)


def _tensor(column: Any) -> Tensor:
    """Return an Arrow list column as one flat tensor, with padding in place of its nulls."""
    numbers = column.combine_chunks().flatten()
    flat = borrow(numbers.to_numpy(zero_copy_only=False))
    if not numbers.null_count:
        return flat
    absent = borrow(numbers.is_null().to_numpy(zero_copy_only=False))
    return torch.where(absent, padding_value(flat.dtype), flat)
