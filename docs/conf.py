"""Build with ``./run -m sphinx -W docs site``."""

project = "gpytorch_dignet"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["results/*.md"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 2
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the underscore that ends a fitted attribute
html_theme = "furo"
html_title = project
html_show_copyright = False
