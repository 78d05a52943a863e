"""The Sphinx configuration. `sphinx-build docs build/site` builds the site."""

import purejaxdqn

project = "purejaxdqn"
release = purejaxdqn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "code"  # docstrings mark code with single backticks
autodoc_typehints = "none"
autodoc_member_order = "bysource"
