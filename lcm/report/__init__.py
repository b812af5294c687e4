"""Views of a cost: a table for notebooks, a self-contained page, and a timeline."""

from lcm.report.page import notebook_html, page_html
from lcm.report.timeline import timeline_json

__all__ = ["notebook_html", "page_html", "timeline_json"]
