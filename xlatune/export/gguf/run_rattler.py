"""A script that installs a package from conda-forge: run_rattler.py SPEC PREFIX DOWNLOADS

rattler checks each download against the SHA-256 in the channel's index.
"""

import asyncio
import sys
from pathlib import Path


async def main(spec: str, prefix: str, downloads: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    gateway = Gateway(cache_dir=downloads / "index")
    packages = await solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(packages, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(main(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
    except Exception as error:  # rattler's errors share no class
        sys.exit(str(error))
