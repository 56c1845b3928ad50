"""From files to batches. The folders and files are stages, which `build.py` calls in turn. It knows no device."""
