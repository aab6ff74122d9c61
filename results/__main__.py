from results.figure import draw
from results.page import PAGE, render

PAGE.write_text(render(), encoding="utf-8")
draw(PAGE.with_suffix(".png"))
