"""What the commands do, as Python calls that take any module."""

from datamodules.tools.bench import bench
from datamodules.tools.check import check
from datamodules.tools.demo import draw_demo
from datamodules.tools.export import export_split
from datamodules.tools.html import to_html
from datamodules.tools.pack import pack

__all__ = ["bench", "check", "draw_demo", "export_split", "pack", "to_html"]
