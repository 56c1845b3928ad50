"""`xlatune export`."""

from collections.abc import Sequence

from xlatune.backends.xla.runtime import environment
from xlatune.config.parsing import Parser
from xlatune.errors import UserError
from xlatune.export.gguf import BITS

SUMMARY = "Write a checkpoint or a finished run as an adapter, a merged model or a GGUF file."


def run(argv: Sequence[str]) -> int:
    parser = Parser("xlatune export", SUMMARY)
    parser.usage = "%(prog)s SOURCE --output_dir FOLDER [options]"
    parser.add_argument("source", help="A checkpoint, or a run's output_dir.")
    parser.add_argument("--output_dir", required=True, help="A folder or URL.")
    parser.add_switch("--merge", "Fold the adapter into its base model.")
    parser.add_argument("--gguf", type=str.lower, choices=list(BITS), help="Write a merged GGUF file and a Modelfile.")
    parser.add_switch("--gguf_adapter", "With --gguf, write the adapter alone.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="Unset: as the run saves it.")
    parser.add_argument("--max_shard_size", default="5GB", help="Of a model's files; default 5GB.")
    parser.add_argument("--model_name_or_path", help="Where the base model is, if it has moved.")
    parser.add_switch("--trust_remote_code", "Run the base model's own code, to merge.")
    parser.add_switch("--overwrite_output_dir", "Replace a model that is there.")
    parser.add_switch("--push_to_hub", "Upload the result.")
    parser.add_argument("--hub_model_id", help="Its name on the hub. Unset: that of output_dir.")
    parser.add_switch("--hub_private_repo", "Make a new repository private; default true.", default=True)
    given = parser.read(argv)
    kind, as_adapter = given.pop("gguf"), given.pop("gguf_adapter")
    if as_adapter and not kind:
        raise UserError("--gguf_adapter needs a type. Add --gguf f16.")
    environment.hide_torch_xla()
    if kind:
        from xlatune.export.gguf.export import export_gguf

        export_gguf(gguf=kind, gguf_adapter=as_adapter, **given)
    else:
        from xlatune.export.export import export

        export(**given)
    return 0
