"""A result's config, tokenizer and other small files: the publisher's own, with only what the run changed."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from xlatune.data.task import Task
from xlatune.errors import UserError, first_line
from xlatune.export.assets import json_edit, names
from xlatune.export.assets.config import EOS, PublishedConfig, as_list
from xlatune.export.assets.names import Files, is_code, is_notice, is_of_processor, is_of_tokenizer
from xlatune.export.assets.processor import processor_files, with_template
from xlatune.export.assets.tokenizer import Loaded, Unlike, changed_like, naming_class
from xlatune.model.loading.files import ModelFiles
from xlatune.utils.console import warn
from xlatune.utils.filenames import ADAPTER_CONFIG, GENERATION, MODEL_CONFIG, TASK


def side_files(base: ModelFiles, saved: Mapping[str, bytes], dtype: str | None) -> dict[str, bytes]:
    """`saved` are those of a checkpoint, as transformers wrote them. `dtype` is None for an adapter."""
    trust = base.trust_remote_code
    try:
        published = names.published_files(base)
        config = PublishedConfig(published, trust)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the files of {base.name}: {first_line(error)}") from None
    is_adapter = ADAPTER_CONFIG in saved
    code = _only(saved, is_code) | _only(published, is_code)
    beside = code if is_adapter else code | {MODEL_CONFIG: published[MODEL_CONFIG]}
    stops = as_list(json_edit.read(saved, GENERATION).get(EOS))
    tokenizer = _Tokenizer(_only(published, is_of_tokenizer), _only(saved, is_of_tokenizer), beside, trust)
    generates = not (TASK in saved and Task.read(json_edit.read(saved, TASK)).has_head)
    end_token = tokenizer.take_new_end(stops, config.stops) if generates else None

    files = _only(published, is_notice) | tokenizer.files() | _only(saved, TASK.__eq__)
    if is_adapter:
        files[ADAPTER_CONFIG] = saved[ADAPTER_CONFIG]
    else:
        files[MODEL_CONFIG] = config.model_config(saved[MODEL_CONFIG], dtype, end_token)
    if generates and (generation := config.generation_config(saved.get(GENERATION))):
        files[GENERATION] = generation
    beside = code | files | {MODEL_CONFIG: published[MODEL_CONFIG]}
    processor = processor_files(_only(published, is_of_processor), _only(saved, is_of_processor), beside, trust)
    if tokenizer.run and tokenizer.base and tokenizer.run.traits.templates != tokenizer.base.traits.templates:
        processor = with_template(processor, tokenizer.run.traits.templates.get("default"))
    files |= processor
    return dict(sorted((files | names.needed_code(files, code)).items()))


def _only(files: Mapping[str, bytes], is_wanted: Callable[[str], bool]) -> Files:
    return {name: content for name, content in files.items() if is_wanted(name)}


class _Tokenizer:
    """The publisher's and the run's, as far as each can be loaded."""

    def __init__(self, published: Files, saved: Files, beside: Files, trust_remote_code: bool) -> None:
        self._published, self._saved, self._fault = published, saved, ""
        self.base: Loaded | None = None
        self.run: Loaded | None = None
        if not saved:
            return
        try:
            self.run = Loaded(saved, beside, trust_remote_code)
            if published:
                with suppress(Unlike):
                    self.base = self.run.of(published)
                # Some publishers leave the class to config.json, which an adapter does not have.
                self.base = self.base or self.run.of(naming_class(published, self.run))
        except Unlike as error:
            self._fault = first_line(error)

    def take_new_end(self, stops: list[int], known: list[int]) -> int | None:
        """The token that the run ends its answers with, if the base did not stop at it. It becomes the eos."""
        if self.run is None:
            return None
        own = self.run.tokenizer.eos_token_id
        published = self.base.tokenizer.eos_token_id if self.base else None
        if own != published and own is not None and (self.base or own not in known):  # the user chose it
            return None if own in known else own
        end = self.run.ending(stops)
        if end is None or end == published or end in known:
            return None
        self.run = self.run.with_eos(end)
        return end

    def files(self) -> Files:
        if (self.run.files if self.run else self._saved).items() <= self._published.items():
            return self._published
        if self.base and self.run:
            try:
                return changed_like(self.base, self.run)
            except Unlike as error:
                self._fault = first_line(error)
        if self._published:
            warn(
                f"The base model's tokenizer files cannot be made to give the run's tokenizer ({self._fault}). "
                "The run's own are written, which transformers 4 may not read."
            )
        return self.run.files if self.run else self._saved
