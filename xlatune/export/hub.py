"""Upload an exported model to the Hugging Face hub."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from huggingface_hub import HfApi
from upath import UPath

from xlatune.errors import RunError, UserError, first_line
from xlatune.utils import storage
from xlatune.utils.console import say


@contextmanager
def _explained(kind: type[Exception], message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise kind(message.format(cause=first_line(error))) from None


def open_repository(name: str | None, folder: UPath, private: bool) -> str:
    """Called before the work, so that a missing token costs no time. Returns the repository's full id."""
    with _explained(
        UserError,
        "Cannot open the hub repository: {cause}\nSet HF_TOKEN to a token that may write, and check hub_model_id.",
    ):
        return HfApi().create_repo(name or folder.name, private=private, exist_ok=True).repo_id


def push(folder: UPath, names: Sequence[str], repository: str, commit_message: str | None = None) -> None:
    """Only the model's own files go: no checkpoint, and nothing else that lies in the folder."""
    message = "The model is saved, but its upload failed: {cause}\nTry again with `xlatune export --push_to_hub`."
    with _explained(RunError, message), tempfile.TemporaryDirectory() as copy:
        if not storage.is_local(folder):
            for name in names:
                storage.write(storage.locate(copy) / name, storage.blocks(folder / name))
        HfApi().upload_folder(
            repo_id=repository,
            folder_path=folder.path if storage.is_local(folder) else copy,
            commit_message=commit_message,
            allow_patterns=list(names),
        )
    say(f"Uploaded to the hub as {repository}.")
