"""Put a GGUF file, its Modelfile and its card into a folder, beside whatever else that holds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import metadata_load
from upath import UPath

from xlatune.checkpoint.inputs import keep_off_inputs
from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.errors import UserError
from xlatune.export.gguf.modelfile import MODELFILE
from xlatune.utils import storage
from xlatune.utils.filenames import CARD


@dataclass(frozen=True)
class Output:
    """Files of other types stay, and the Modelfile names the newest."""

    folder: UPath
    name: str  # of the GGUF file
    overwrite: bool
    inputs: Sequence[UPath]

    def check(self) -> None:
        with storage.reading_from(self.folder):
            manifest, is_there = Manifest(self.folder), (self.folder / self.name).exists()
            keep_off_inputs(self.folder, [self.name, MODELFILE], self.inputs)
            foreign = manifest.foreign([MODELFILE])
        if storage.is_local(self.folder):
            nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
            if not (nearest.is_dir() and os.access(nearest.path, os.W_OK)):
                raise UserError(f"{nearest} is not a folder that you may write to. Choose another output_dir.")
        if foreign and not (is_there or MODELFILE in manifest.files):  # a loose file, and no part of a model
            raise manifest.refusal(foreign)
        if (is_there or foreign) and not self.overwrite:
            what = self.name if is_there else f"a {MODELFILE} that was edited"
            raise UserError(
                f"{self.folder} already holds {what}. Choose another output_dir, or add --overwrite_output_dir."
            )

    def write(self, file: Path, modelfile: str, card: str) -> list[str]:
        """Returns the names of the files written."""
        self.check()  # again, since the work took long
        draft, final = self.folder / f".{self.name}.partial", self.folder / self.name
        with storage.writing_to(self.folder):
            manifest = Manifest(self.folder)
            try:  # an earlier file stays until the new one is verified
                manifest.record({self.name: storage.write_verified(draft, storage.blocks(UPath(file)))})
                if storage.is_local(final):
                    storage.move(draft, final)
                else:  # the store copies it, with no second upload
                    final.fs.cp_file(draft.path, final.path)
            finally:
                storage.remove(draft)
            files = {MODELFILE: modelfile.encode()}
            if not (manifest.foreign([CARD]) or manifest.files.get(CARD, {}).get("of_model")):
                files[CARD] = card.encode()
        write_own(self.folder, files, overwrite=True)
        return [self.name, *files]


def gguf_card(folder: Path, name: str, base_file: str | None) -> str:
    """It keeps the links to the base, the data and the licence from the card of the Hugging Face `folder`."""
    head = metadata_load(folder / CARD) or {}
    head = {key: value for key, value in head.items() if key.startswith(("license", "datasets", "pipeline_tag"))} | {
        "tags": ["gguf", "sft", "xlatune"],
        **({"base_model": head["base_model"]} if "base_model" in head else {}),
    }
    model = f"--model {base_file} --lora {name}" if base_file else f"--model {name}"
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(head)}---\n",
            f"# {name}\n",
            "Fine-tuned with xlatune, for llama.cpp and Ollama."
            + (f" It is an adapter: put the base model beside it as `{base_file}`.\n" if base_file else "\n"),
            f"```sh\nllama-cli {model}\nollama create tuned && ollama run tuned\n```\n",
        ]
    )
