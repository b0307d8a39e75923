"""MkDocs hooks that add the README and the changelog to the site, and check links to the source."""

import logging
import pathlib
import re

from mkdocs.structure.files import File

DOCS = pathlib.Path(__file__).parent
log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    for page, source in (("index.md", "README.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (DOCS.parent / source).read_text()
        text = re.sub(r"\]\((?!docs/|#|CHANGELOG)", "](../", text).replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    """Turns a link to a file outside the site into its path, once that file is found to exist."""

    def replace(link):
        target = (DOCS / page.file.src_uri).parent.joinpath(link[2]).resolve()
        if target.is_relative_to(DOCS):
            return link[0]
        if not target.exists():
            log.warning(f"{page.file.src_uri} links to {link[2]}, which does not exist")
        return f"{link[1]} (`{target.relative_to(DOCS.parent)}`)"

    return re.sub(r"\[([^\]]+)\]\((\.\./[^)#]+)\)", replace, markdown)
