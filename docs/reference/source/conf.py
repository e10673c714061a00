"""Sphinx's settings for scripts/reference.sh."""

import os

from docutils import nodes

extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "breathe", "sphinx_markdown_builder"]
root_doc = "python"
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
markdown_anchor_signatures = True
napoleon_use_param = False
breathe_projects = {"tms": os.environ["DOXYGEN_XML"]}
breathe_default_project = "tms"
smartquotes = False
autodoc_mock_imports = ["cupy", "numba"]


def setup(app):
    """The Markdown builder would drop the star before keyword-only arguments."""
    app.add_node(nodes.abbreviation, override=True, markdown=(lambda *_: None, lambda *_: None))
