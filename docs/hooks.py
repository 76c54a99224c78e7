"""A hook for MkDocs. The site has the repository's layout, so that each link works in both."""

import pathlib

from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).resolve().parent.parent
# The pages, and the files that they link to.
PUBLISHED = (
    "*.md",
    "docs/*.md",
    "docs/images/*",
    "examples/README.md",
    "examples/**/*.py",
    "monitoring/*",
    "protos/*.proto",
    "core/hedgerow/_base/repairs.py",
)


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = (path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern))
    return Files(
        theme + [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    )
